"""int32 sums = one band of integer weights x one panel of 8-bit activations.

A panel has 64 bytes for each input. They are `[inputs / 4][64 tokens][4]`, ready to multiply, except for unstructured
weights, which read any four lines of `[inputs][64 tokens]` and interleave them in registers.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise

from tvm import tirx

from sparsec.formats.integer import DENSE_ROWS, Integer, IntegerDense
from sparsec.formats.integer.cells import CELLS_PER_INPUT, slice_cells
from sparsec.formats.integer.words import WORD
from sparsec.schedules.cpu.integer.dot import Dot, interleave
from sparsec.schedules.cpu.panels import PANEL, for_width, register_groups
from sparsec.schedules.tir import (
    Expr,
    Index,
    Pointer,
    Register,
    ceil_div,
    function,
    index,
    invoke,
    let,
    loop,
    prefetch,
    remainder,
    smaller,
    splat,
    view,
)

_LINE, _CELLS_AHEAD = 16, 256


def multiply(
    format: Integer, dot: Dot, width: Index, x: Pointer, y: Pointer, shape: tuple[Expr, Expr], arrays: Sequence[Pointer]
) -> None:
    """Emit the calls for the tokens up to `width`. The shape is the band's rows and words of inputs."""
    assert format.saturating or not dot.saturating
    rows, words = shape
    dense = isinstance(format, IntegerDense)
    if dense:
        invoke(_dense_routine(format.tile, dot), x, y, arrays[2], rows, words, width)
    invoke(_sparse_routine(format.tile, format.height, format.gathered, dense, dot), x, y, arrays[1], words, width)


@cache
def _dense_routine(tile: int, dot: Dot) -> tirx.PrimFunc:
    with function("dense_int8_product", (tile, dot)) as f:
        x, y, cells = (f.pointer(name, "int32") for name in ("x", "y", "cells"))
        rows, words, width = f.integer("rows"), f.integer("words"), f.integer("width")
        grouped = let(rows - remainder(rows, DENSE_ROWS))
        strips = [dot.strip >> halved for halved in range(dot.strip.bit_length())]
        edges = [0, *(let(width - remainder(width, strip * dot.lanes)) for strip in strips[:-1]), width]

        def multiply_block(first: Expr, depth: Expr, row: Expr, height: int, token: Expr, vectors: int) -> None:
            weights, source = view(cells + first * rows + row * depth), view(x + first * PANEL + token)
            totals = [_Sums(y + (row + r) * PANEL + token, vectors, dot, first > 0) for r in range(height)]
            with loop(depth) as k:
                loaded = [let(source.load(k * PANEL + v * dot.lanes, dot.lanes)) for v in range(vectors)]
                for r, total in enumerate(totals):
                    total.add(loaded, weights[k * height + r])
            for total in totals:
                total.store()

        with loop(0, words, tile // WORD) as first:
            block = partial(multiply_block, first, let(smaller(words - first, tile // WORD)))
            with loop(0, grouped, DENSE_ROWS) as row:
                for strip, (start, end) in zip(strips, pairwise(edges), strict=True):
                    with loop(start, end, strip * dot.lanes) as token:
                        block(row, DENSE_ROWS, token, strip)
            with loop(grouped, rows) as row, loop(0, width, dot.lanes) as token:
                block(row, 1, token, 1)
    return f.built


@cache
def _sparse_routine(tile: int, height: int, gathered: bool, adding: bool, dot: Dot) -> tirx.PrimFunc:
    per_word = WORD if gathered else 1
    head, step = slice_cells(height, per_word)
    together = dot.accumulators // (2 * WORD) if gathered else dot.accumulators  # interleaving needs registers too
    granule = WORD * dot.lanes if gathered else 16
    with function("sell_int8_product" if gathered else "bsr1x4_int8_product", (tile, height, adding, dot)) as f:
        x, y, cells = (f.pointer(name, "int32") for name in ("x", "y", "cells"))
        words, width = f.integer("words"), f.integer("width")
        halves, cursor = view(cells, "uint16"), Register(index(0))

        def add_word(total: _Sums, source: Pointer, word: Expr, offsets: Pointer) -> None:
            lines = [view(source + index(offsets[place])) for place in range(per_word)]
            loaded = (
                [line.load(at, dot.lanes) for line in lines] for at in total.places[: len(total.places) // per_word]
            )
            total.add([vector for some in loaded for vector in (interleave(some) if gathered else some)], word)

        def multiply_tile(first: Index, tokens: int, keep: bool) -> None:
            source = view(x + first * WORD * CELLS_PER_INPUT)
            slices = let(index(cells[cursor.get()]))
            cursor.add(1)
            with loop(slices):
                start = let(cursor.get())
                length, *rows = (let(index(halves[2 * start + at])) for at in range(1 + height))
                cursor.set(start + head + length * step)
                for ahead in range(0, _LINE * per_word * height // 2 + 1, _LINE):
                    prefetch(cells + start + (_CELLS_AHEAD + ahead))
                end, units = let(cursor.get()), tokens // (per_word * dot.lanes)
                for token, count in register_groups(units, together, per_word * dot.lanes):
                    totals = [_Sums(y + row * PANEL + token, count * per_word, dot, keep) for row in rows]
                    with loop(start + head, end, step) as at:
                        for r, total in enumerate(totals):
                            offsets = halves + 2 * (at + height) + r * per_word
                            add_word(total, source + token // per_word, cells[at + r], offsets)
                    for total in reversed(totals):  # a row that is named twice has its weights in the first place
                        total.store()

        def multiply_all(tokens: int) -> None:
            if not adding:
                multiply_tile(0, tokens, keep=False)
            with loop(0 if adding else tile // WORD, words, tile // WORD) as first:
                multiply_tile(first, tokens, keep=True)

        for_width(let(ceil_div(width, granule) * granule), range(PANEL, 0, -granule), multiply_all)
    return f.built


class _Sums:
    """Vectors of one row's sums, held in registers from `__init__` to `store`."""

    def __init__(self, home: Pointer, vectors: int, dot: Dot, keep: bool | Expr) -> None:
        self._home, self._dot = home, dot
        self.places = range(0, vectors * dot.lanes, dot.lanes)
        zero = splat(tirx.const(0, "int32"), dot.lanes)
        self._sums = [Register(tirx.if_then_else(keep, home.load(at, dot.lanes), zero)) for at in self.places]

    def add(self, activations: Sequence[Expr], word: Expr) -> None:
        weights = let(splat(word, self._dot.lanes))
        for total, vector in zip(self._sums, activations, strict=True):
            total.set(self._dot.accumulate(total.get(), vector, weights))

    def store(self) -> None:
        for at, total in zip(self.places, self._sums, strict=True):
            self._home[at] = total.get()
