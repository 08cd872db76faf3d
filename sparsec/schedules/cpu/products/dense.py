"""The dense product."""

from dataclasses import replace

from sparsec.formats.dense import Dense
from sparsec.formats.dense_words import DenseWords
from sparsec.schedules.cpu.encodings.widened import widened_run
from sparsec.schedules.cpu.products import stream
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.cpu.products.tile import Tile, tiles
from sparsec.schedules.tir import Expr, ceil_div, let, loop, prefetch, remainder, smaller, view

_WEIGHTS_AHEAD = 1024  # the processor's own prefetcher stops at the end of each page


def multiply(format: Dense, on: Operands, unroll: int = 1) -> None:
    """A step of the loop takes so many words."""
    (values,), size = on.arrays, on.encoding.word.inputs
    grouped, columns = let(on.rows - remainder(on.rows, format.height)), let(ceil_div(on.columns, size) * size)
    with loop(ceil_div(columns, format.tile)) as number:
        start = let(number * format.tile)
        depth, x = let(smaller(columns - start, format.tile)), view(on.x + start * on.stride)
        unrolled = let(depth - remainder(depth, unroll * size))

        def multiply_rows(row: Expr, height: int) -> None:
            stored = values + start * on.rows + row * depth
            narrow = not on.encoding.converts
            weights = widened_run(stored, height * depth, height * format.tile, on.cpu) if narrow else view(stored)

            def add(tile: Tile, first: Expr, words: int) -> None:
                prefetch(stored + first * height + _WEIGHTS_AHEAD)
                for k in (first + word * size for word in range(words)):
                    tile.multiply_add(x + k * on.stride + tile.start, range(height), weights + k * height)

            for tile in tiles(on, [row + r for r in range(height)], height, number, first=number == 0):
                with loop(0, unrolled, unroll * size) as k:
                    add(tile, k, unroll)
                if unroll > 1:
                    with loop(unrolled, depth, size) as k:
                        add(tile, k, 1)

        with loop(0, grouped, format.height) as row:
            multiply_rows(row, format.height)
        with loop(grouped, on.rows) as row:
            multiply_rows(row, 1)


def multiply_words(format: DenseWords, on: Operands) -> None:
    rest, words = on.arrays
    multiply(format, replace(on, arrays=[words]), 2)
    if format.word.splits:
        stream.multiply(format.rest, replace(on, arrays=[rest]))
