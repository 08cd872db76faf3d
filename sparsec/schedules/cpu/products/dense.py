"""The dense product."""

from dataclasses import replace

from sparsec.formats.dense import Dense
from sparsec.formats.dense_words import DenseWords
from sparsec.schedules.cpu.encodings.widened import widened_run
from sparsec.schedules.cpu.products import stream
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.cpu.products.tile import Tile, tiles
from sparsec.schedules.tir import Expr, Index, ceil_div, let, loop, prefetch, remainder, smaller, view

_WEIGHTS_AHEAD = 1024  # the processor's own prefetcher stops at the end of each page
_SUMS = 12  # one vector of tokens needs so many rows to hide the latency of a multiply-add


def multiply(format: Dense, on: Operands, unroll: int = 1) -> None:
    """A step of the loop takes so many words."""
    (values,), size = on.arrays, on.encoding.word.inputs
    grouped, columns = let(on.rows - remainder(on.rows, format.height)), let(ceil_div(on.columns, size) * size)
    with loop(ceil_div(columns, format.tile)) as number:
        start = let(number * format.tile)
        depth, x = let(smaller(columns - start, format.tile)), view(on.x + start * on.stride)
        unrolled = let(depth - remainder(depth, unroll * size))

        def multiply_rows(row: Expr, height: int, groups: int = 1) -> None:
            stored, count = values + start * on.rows + row * depth, groups * height
            narrow = not on.encoding.converts
            weights = widened_run(stored, count * depth, count * format.tile, on.cpu) if narrow else view(stored)

            def add(tile: Tile, first: Expr, words: int) -> None:
                for top in range(0, count, height):
                    prefetch(stored + top * depth + first * height + groups * _WEIGHTS_AHEAD)
                    for k in (first + word * size for word in range(words)):
                        own = weights + top * depth + k * height
                        tile.multiply_add(x + k * on.stride + tile.start, range(top, top + height), own)

            for tile in tiles(on, [row + r for r in range(count)], count, number, first=number == 0):
                with loop(0, unrolled, unroll * size) as k:
                    add(tile, k, unroll)
                if unroll > 1:
                    with loop(unrolled, depth, size) as k:
                        add(tile, k, 1)

        joined: Index = 0
        if on.vectors == 1 and not on.encoding.converts and (groups := _SUMS // format.height) > 1:
            joined = let(on.rows - remainder(on.rows, groups * format.height))
            with loop(0, joined, groups * format.height) as row:
                multiply_rows(row, format.height, groups)
        with loop(joined, grouped, format.height) as row:
            multiply_rows(row, format.height)
        with loop(grouped, on.rows) as row:
            multiply_rows(row, 1)


def multiply_words(format: DenseWords, on: Operands) -> None:
    rest, words = on.arrays
    multiply(format, replace(on, arrays=[words]), 2)
    if format.word.splits:
        stream.multiply(format.rest, replace(on, arrays=[rest]))
