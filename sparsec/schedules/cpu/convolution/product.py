"""One channel tile of a band of output channels, times the staged pixels."""

from collections.abc import Sequence
from functools import cache, partial

from tvm import tirx

from sparsec.epilogues.sequence import Steps
from sparsec.formats.convolution.csf import OFFSET_UNIT, Csf
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.convolution.results import Results
from sparsec.schedules.cpu.encodings.encoding import Encoding, Segment
from sparsec.schedules.cpu.encodings.widened import load_weights
from sparsec.schedules.cpu.panels import LINE
from sparsec.schedules.cpu.products.tile import most_vectors
from sparsec.schedules.tir import (
    Expr,
    Pointer,
    Register,
    anchored,
    ceil_div,
    either,
    function,
    index,
    let,
    loop,
    prefetch,
    scratch,
    smaller,
    view,
    when,
)

_SLICES_AHEAD = 4  # sorting makes the order of the rows one that the processor cannot guess
_VALUES_AHEAD = 256


def register_groups(format: Csf, encoding: Encoding, cpu: Cpu) -> list[range]:
    """The tile's vectors, in near-equal groups whose sums fit the registers."""
    vectors, rows = format.tiling.vectors, format.block * format.height
    # Either the inputs of a step are held in registers, or its weights.
    holding_weights = (cpu.registers - encoding.spare - format.block) // rows
    most = max(most_vectors(cpu, rows, format.block, encoding.spare), holding_weights)
    count = -(-vectors // most)
    return [range(vectors * group // count, vectors * (group + 1) // count) for group in range(count)]


@cache
def product_routine(format: Csf, encoding: Encoding, steps: Steps, cpu: Cpu) -> tirx.PrimFunc:
    """(staged, sums, cursor, slices, adding, finishing, step, upcoming, its plane, its channels, table, scales,
    *arrays, *results).

    With `adding`, the sums start from those of earlier tiles. With `finishing`, they go through the epilogue to the
    output, as whole vectors `step` pixels apart. `cursor` holds the steps and the slices that earlier tiles took.
    The pixels that will be staged next are prefetched a few channels a slice, so that the wait overlaps the sums.
    The table is the encoding's for this tile, and the scales are those of its converted pixels.
    """
    tiling, block, height = format.tiling, format.block, format.height
    lanes, row_size = tiling.lanes, tiling.vectors * tiling.lanes
    line_starts = [*range(0, row_size, LINE), row_size - 1]
    # Only a lone row's loads are operands of its FMAs. On Zen 3, which has no AVX-512, an anchor costs 3%.
    based = anchored if block == 1 and "avx512f" in cpu.features else view
    longest = 0 if encoding.converts or encoding.dtype == "float32" else format.tile * block * height
    # Dense weights may come from memory as fast as it gives them, so each pass over a slice fetches some of the next.
    groups, streams = register_groups(format, encoding, cpu), format.is_dense and block > 2
    key = (encoding, streams, block, height, lanes, tiling.vectors, tiling.tall, longest, steps, cpu)
    with function("convolution_product", key) as f:
        staged = f.pointer("staged", "int32" if encoding.converts else "float32")
        sums, cursor = f.pointer("sums"), f.pointer("cursor", "int64")
        slices, adding, finishing, step = f.integers("slices", "adding", "finishing", "step")
        upcoming, upcoming_plane, upcoming_channels = f.pointer("upcoming"), f.integer("plane"), f.integer("channels")
        table, scales = f.pointer("table", "int32"), f.pointer("scales")
        rows, lengths, offsets = f.pointers("rows", "lengths", "offsets", dtype="uint16")
        values = f.pointer("values", encoding.dtype)
        wide = scratch(longest + lanes) if longest else None
        results = Results.declare(f, steps)
        step = step if tiling.tall else lanes

        def rows_of(number: Expr) -> list[Expr]:
            return [let(index(rows[number * block * height + row])) for row in range(block * height)]

        def fetch_sums(ahead: Sequence[Expr]) -> None:
            for row in ahead:
                for at in range(0, row_size, LINE):
                    prefetch(sums + row * row_size + at)

        def fetch_results(ahead: Sequence[Expr]) -> None:
            pixels = [v * step for v in range(tiling.vectors)] if tiling.tall else line_starts
            for row in ahead:
                own = results.at(row)
                for tensor in map(view, (*own.operands, own.y)):
                    for pixel in pixels:
                        prefetch(tensor + pixel)

        def multiply(members: Sequence[Expr], group: range, begin: Expr, length: Expr, weights: Pointer) -> None:
            homes = [sums + let(row * row_size) for row in members]
            segments = [
                {v: Segment(table + row * encoding.record, scales + v * lanes) for v in group} for row in members
            ]
            totals = [{v: Register(encoding.zero(segment, cpu)) for v, segment in own.items()} for own in segments]
            if encoding.in_place:
                with when(adding != 0):
                    for home, own in zip(homes, totals, strict=True):
                        for v, total in own.items():
                            total.set(home.load(v * lanes, lanes))
            with loop(length) as at:
                for member in range(height):
                    entry = at * height + member
                    source = based(staged + index(offsets[begin * height + entry]) * (OFFSET_UNIT * cpu.lanes // lanes))
                    pixels = cache(lambda v, source=source: let(source.load(v * cpu.lanes, cpu.lanes)))
                    weight = cache(lambda row, entry=entry: let(encoding.weights(weights + (entry * block + row), cpu)))
                    pairs = [(row, v) for row in range(block) for v in group]
                    for row, v in sorted(pairs, key=lambda pair: pair[len(group) > block > 1]):
                        total = totals[member * block + row][v]
                        total.set(encoding.multiply_add(total.get(), pixels(v), weight(row), cpu))
                if streams:
                    share = -(-block // len(groups))
                    prefetch(values + (begin + length) * block + (groups.index(group) * length + at) * share)

            def finish() -> None:
                for row, home, own in zip(members, homes, totals, strict=True):
                    place = results.at(row)
                    constants = place.channel_constants(lanes)
                    for v, total in own.items():
                        value = total.get() if encoding.in_place else home.load(v * lanes, lanes)
                        place.y[v * step] = place.finished(value, constants, v * step, lanes)

            def keep(onto_earlier: bool = False) -> None:
                for v in group:  # a row may be named twice, so all are read before any is written
                    wide = [
                        encoding.widened(own[v].get(), of[v], cpu) for own, of in zip(totals, segments, strict=True)
                    ]
                    if onto_earlier:
                        wide = [
                            let(value + home.load(v * lanes, lanes)) for value, home in zip(wide, homes, strict=True)
                        ]
                    for home, value in zip(homes, wide, strict=True):
                        home[v * lanes] = value

            if encoding.in_place:
                either(finishing != 0, finish, keep)
            else:
                either(adding != 0, partial(keep, True), keep)
                with when(finishing != 0):
                    finish()

        def weights_of(begin: Expr, length: Expr) -> Pointer:
            """Narrow ones are widened a vector at a time, and not once for each use."""
            own = view(values + begin * height * block)
            if wide:
                with loop(0, length * height * block, lanes) as at:
                    wide[at] = load_weights(own, at, lanes, cpu)
            return wide or own

        def fetch_upcoming(count: Expr, share: Expr) -> None:
            with loop(count * share, smaller((count + 1) * share, upcoming_channels)) as channel:
                for pixel in line_starts:
                    prefetch(upcoming + channel * upcoming_plane + pixel)

        share = let(ceil_div(upcoming_channels, slices))
        position, first = Register(cursor[0]), let(cursor[1])
        with loop(slices) as count:
            number = let(first + count)
            begin, length = let(position.get()), let(index(lengths[number]))
            ahead = rows_of(number + max(_SLICES_AHEAD // (block * height), 1))
            prefetch(values + begin * height * block + _VALUES_AHEAD)
            with when(tirx.Or(adding != 0, finishing == 0)):
                fetch_sums(ahead)
            with when(finishing != 0):
                fetch_results(ahead)
            if not tiling.tall:
                fetch_upcoming(count, share)
            members, weights = rows_of(number), weights_of(begin, length)
            for group in groups:
                multiply(members, group, begin, length, weights)
            position.add(length)
        cursor[0], cursor[1] = position.get(), first + slices
    return f.built
