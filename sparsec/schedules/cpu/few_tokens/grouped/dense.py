"""Multiply dense grouped weights as integers, or read them as fp32."""

from itertools import chain, product

from sparsec.formats.few_tokens.base import UNIT
from sparsec.formats.few_tokens.grouped import STREAMS, Grouped
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.widened import load_weights
from sparsec.schedules.cpu.few_tokens.band import Band
from sparsec.schedules.cpu.few_tokens.grouped.tiles import Tile
from sparsec.schedules.cpu.few_tokens.lanes import LINE_BYTES
from sparsec.schedules.cpu.integer.dot import SmallSum, dot_for
from sparsec.schedules.tir import Expr, Pointer, Register, divide, let, loop, prefetch, remainder, splat, view

_AHEAD_BYTES = 512


def multiply_dense(tile: Tile) -> None:
    coding, lanes, arrays = tile.format.coding, tile.format.slab, tile.band.arrays
    words = coding.span * coding.level_bits // 32 * lanes  # of a slab's span
    sources = [
        view(arrays["levels"] + (stream * arrays["sizes"][0] + tile.number) * (coding.spans * words))
        for stream in tile.streams
    ]
    results = [[Register(splat(0.0, lanes)) for _ in tile.rows] for _ in sources]
    with loop(coding.spans) as span:
        totals = _span_totals(tile, [source + span * words for source in sources], span)
        for stream, own_totals, own_results in zip(tile.streams, totals, results, strict=True):
            scales, real = tile.scales(span, stream, 0, lanes), f"float32x{lanes}"
            zeros = (
                None if coding.zero_point else let(arrays["zeros"].load(tile.place(span, stream), lanes).astype(real))
            )
            for row, total, result in zip(tile.rows, own_totals, own_results, strict=True):
                scale, offset = (splat(row.factors[2 * span + at], lanes) for at in range(2))
                result.add(
                    (total.get().astype(real) - (offset if zeros is None else offset * zeros)) * (scales * scale)
                )
    for stream, own_results in zip(tile.streams, results, strict=True):
        for row, result in zip(tile.rows, own_results, strict=True):
            row.sums[stream * lanes] = row.sums.load(stream * lanes, lanes) + result.get()


def _span_totals(tile: Tile, sources: list[Pointer], span: Expr) -> list[list[Register]]:
    """The products of the stored levels and the digits, as [slab][row]."""
    coding, lanes, dot = tile.format.coding, tile.format.slab, dot_for(tile.cpu)
    run, nibble = coding.run, splat(0x0F0F0F0F, lanes, "int32")
    totals = [[Register(splat(0, lanes, "int32")) for _ in tile.rows] for _ in sources]
    with loop(0, coding.span * coding.level_bits // 32, run) as start:
        for source, at in product(sources if tile.cold else (), range(0, run * lanes, LINE_BYTES // 4)):
            prefetch(source + (start * lanes + at + _AHEAD_BYTES // 4))
        # With 8 bits, both nibbles meet the same input, and the high one counts 16 times.
        for factor, halves in [(1, (0, 1))] if coding.level_bits == 4 else [(1, (0,)), (16, (1,))]:
            sums = [[SmallSum(dot) for _ in tile.rows] for _ in sources]
            # With a count that it could see, LLVM would unroll the loop, regroup the additions, and spill their terms.
            with loop(start, start + tile.band.arrays["sizes"][1]) as word:
                stored = [let(source.load(word * lanes, lanes)) for source in sources]
                levels = [[let(both >> splat(4 * half, lanes, "int32") & nibble) for half in halves] for both in stored]
                for number, row in enumerate(tile.rows):
                    first = span * (coding.span // 4) + word * len(halves)
                    inputs = [let(splat(row.words[first + place], lanes)) for place in range(len(halves))]
                    for own, vectors in zip(sums, levels, strict=True):
                        for pair in zip(vectors, inputs, strict=True):
                            own[number].add(*pair)
            for total, small in zip(chain(*totals), chain(*sums), strict=True):
                total.add(small.total(factor))
    return totals


class GroupedColumn:
    """Reads one input's weights down a band, as fp32."""

    def __init__(self, format: Grouped, band: Band, column: Expr, cpu: Cpu) -> None:
        self._format, self._band, self._cpu = format, band, cpu
        coding, fields = format.coding, 32 // format.coding.level_bits
        padded = let(
            divide(column, coding.group) * coding.spans_of_group * coding.span + remainder(column, coding.group)
        )
        self._spans, self._span = coding.spans, let(divide(padded, coding.span))
        self._words, self._word = let(self._spans * (coding.span // fields)), let(divide(padded, fields))
        self._shift = let((remainder(padded, 4) * 8 + divide(remainder(padded, fields), 4) * 4).astype("int32"))

    def read(self, row: Expr) -> list[Expr]:
        arrays, lanes, coding, vectors = self._band.arrays, self._format.slab, self._format.coding, []
        for at in range(0, UNIT, lanes):
            slab = let(divide(self._band.first + row + at, lanes))
            tile, stream = divide(slab, STREAMS), remainder(slab, STREAMS)
            words = arrays["levels"].load(
                ((stream * arrays["sizes"][0] + tile) * self._words + self._word) * lanes, lanes
            )
            stored = words >> splat(self._shift, lanes) & splat((1 << coding.level_bits) - 1, lanes, "int32")
            place = let(((tile * self._spans + self._span) * STREAMS + stream) * lanes)
            zeros = (
                splat(coding.zero_point, lanes, "int32")
                if coding.zero_point
                else arrays["zeros"].load(place, lanes).astype(stored.ty)
            )
            scales = load_weights(arrays["scales"], place, lanes, self._cpu)
            vectors.append((stored - zeros).astype(f"float32x{lanes}") * scales)
        return vectors
