"""Multiply dense grouped weights as integers, or read them as fp32."""

from itertools import product

from tvm import tirx

from sparsec.formats.few_tokens.base import UNIT
from sparsec.formats.few_tokens.grouped import STREAMS, GroupedDense
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.few_tokens.band import Band
from sparsec.schedules.cpu.few_tokens.grouped.tiles import Tile
from sparsec.schedules.cpu.few_tokens.lanes import LINE_BYTES
from sparsec.schedules.cpu.integer.dot import SmallSum, dot_for
from sparsec.schedules.cpu.narrow import load_weights
from sparsec.schedules.tir import Expr, Register, divide, let, loop, prefetch, remainder, splat, view

_RUN = 8  # words of inputs whose products with nibbles fit in 16 bits
_AHEAD_BYTES = 512


def multiply_dense(tile: Tile) -> None:
    coding, lanes, arrays, dot = tile.format.coding, tile.format.slab, tile.band.arrays, dot_for(tile.cpu)
    words = coding.span * coding.bits // 32  # of a row's span
    sources = [
        view(arrays["levels"] + (stream * arrays["tiles"][0] + tile.number) * tile.spans * (words * lanes))
        for stream in tile.streams
    ]
    pairs = list(product(range(len(sources)), range(len(tile.rows))))
    nibble, run = _repeat(0x0F0F0F0F, lanes), min(_RUN, coding.span // 4)
    with loop(tile.spans) as span:
        totals = {pair: Register(_repeat(0, lanes)) for pair in pairs}
        with loop(0, coding.span // 4, run) as start:
            first = let((span * words + divide(start * coding.bits, 8)) * lanes)
            if tile.cold:
                for levels_of, at in product(sources, range(0, run * coding.bits // 8 * lanes, LINE_BYTES // 4)):
                    prefetch(levels_of + (first + at + _AHEAD_BYTES // 4))
            for place in range(coding.bits // 4):  # a byte is two nibbles, of which the second counts 16 times
                sums = {pair: SmallSum(dot) for pair in pairs}
                for word in range(run):
                    stored, high = divmod(word, 2) if coding.bits == 4 else (word, place)
                    loaded = [source.load(first + stored * lanes, lanes) for source in sources]
                    levels = [let((both >> _repeat(4, lanes) if high else both) & nibble) for both in loaded]
                    for number, row in enumerate(tile.rows):
                        inputs = let(splat(row.words[span * (coding.span // 4) + start + word], lanes))
                        for source, own in enumerate(levels):
                            sums[source, number].add(own, inputs)
                for pair in pairs:
                    totals[pair].add(sums[pair].total(16**place))
        for source, stream in enumerate(tile.streams):
            scales, real = tile.scales(span, stream, 0, lanes), f"float32x{lanes}"
            zeros = None if coding.zero else let(arrays["zeros"].load(tile.place(span, stream), lanes).astype(real))
            for number, row in enumerate(tile.rows):
                scale, offset = (splat(row.factors[2 * span + at], lanes) for at in range(2))
                exact = totals[source, number].get().astype(real) - (offset if zeros is None else offset * zeros)
                row.sums[stream * lanes] = row.sums.load(stream * lanes, lanes) + exact * (scales * scale)


class GroupedColumn:
    """Reads one input's weights down a band, as fp32."""

    def __init__(self, format: GroupedDense, band: Band, column: Expr, cpu: Cpu) -> None:
        self._format, self._band, self._cpu = format, band, cpu
        coding, fields = format.coding, 32 // format.coding.bits
        padded = let(
            divide(column, coding.group) * coding.spans_of_group * coding.span + remainder(column, coding.group)
        )
        self._spans, self._span = let(coding.spans(band.inputs)), let(divide(padded, coding.span))
        self._words, self._word = let(self._spans * (coding.span // fields)), let(divide(padded, fields))
        self._shift = let((remainder(padded, 4) * 8 + divide(remainder(padded, fields), 4) * 4).astype("int32"))

    def read(self, row: Expr) -> list[Expr]:
        arrays, lanes, coding, vectors = self._band.arrays, self._format.slab, self._format.coding, []
        for at in range(0, UNIT, lanes):
            slab = let(divide(self._band.first + row + at, lanes))
            tile, stream = divide(slab, STREAMS), remainder(slab, STREAMS)
            words = arrays["levels"].load(
                ((stream * arrays["tiles"][0] + tile) * self._words + self._word) * lanes, lanes
            )
            stored = words >> splat(self._shift, lanes) & _repeat((1 << coding.bits) - 1, lanes)
            place = let(((tile * self._spans + self._span) * STREAMS + stream) * lanes)
            zeros = _repeat(coding.zero, lanes) if coding.zero else arrays["zeros"].load(place, lanes).astype(stored.ty)
            scales = load_weights(arrays["scales"], place, lanes, self._cpu)
            vectors.append((stored - zeros).astype(f"float32x{lanes}") * scales)
        return vectors


def _repeat(value: int, lanes: int) -> Expr:
    return splat(tirx.const(value, "int32"), lanes)
