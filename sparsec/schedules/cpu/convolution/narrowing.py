"""Convert a staged tile of pixels to a 16-bit type. Two vectors of fp32 pixels become one of the machine's vectors."""

from functools import cache

from tvm import tirx

from sparsec.formats.convolution.tiling import Tiling
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.encoding import CHUNK, Chunk, Encoding
from sparsec.schedules.tir import Expr, Index, function, let, loop, scratch


def shares_scales(tiling: Tiling) -> bool:
    """Where the taps of several output rows read one staged vector, a lane has one scale for the whole tile."""
    return tiling.line_length > tiling.vectors


@cache
def narrowing_routine(tiling: Tiling, encoding: Encoding, cpu: Cpu) -> tirx.PrimFunc:
    """(staged, narrow, scales, channels). It leaves a scale for each output pixel of the tile."""
    lanes, shared = cpu.lanes, shares_scales(tiling)
    vectors = 1 if shared else tiling.vectors
    with function(f"pixels_to_{encoding.name}", (tiling.channel_vectors, vectors, tiling.vectors, encoding, cpu)) as f:
        staged, narrow, scales = f.pointer("staged"), f.pointer("narrow", "int32"), f.pointer("scales")
        inputs, found = let(f.integer("channels") * (tiling.channel_vectors // vectors)), scratch(CHUNK * lanes)

        def convert(first: Index, count: int) -> None:
            def read(feature: Index, number: int) -> Expr:
                return staged.load(((feature * vectors + first) * 2 + number % (2 * count)) * lanes, lanes)

            pack = encoding.packer(Chunk(cpu, read, inputs, found, found))
            with loop(inputs) as feature:
                for own in range(count):
                    halves = [(let(read(feature, number)), number) for number in (2 * own, 2 * own + 1)]
                    narrow[(feature * vectors + first + own) * lanes] = pack(halves)
            for own in range(tiling.vectors if shared else count):
                scales[(first + own) * 2 * lanes] = found.load(own % count * 2 * lanes, 2 * lanes)

        together = CHUNK // 2
        if vectors >= together:
            with loop(0, vectors - vectors % together, together) as first:
                convert(first, together)
        if vectors % together:
            convert(vectors - vectors % together, vectors % together)
    return f.built
