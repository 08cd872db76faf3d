"""The dense product."""

from sparsec.formats.dense import Dense
from sparsec.schedules.cpu.narrow import widened_run
from sparsec.schedules.cpu.panels import PANEL, register_groups
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.cpu.products.tile import Tile, most_vectors
from sparsec.schedules.tir import Expr, let, loop, prefetch, remainder, smaller, view

_WEIGHTS_AHEAD = 1024  # the processor's own prefetcher stops at the end of each page


def multiply(format: Dense, on: Operands) -> None:
    (values,) = on.arrays
    lanes = on.cpu.lanes
    grouped = let(on.rows - remainder(on.rows, format.height))
    with loop(0, on.columns, format.tile) as start:
        depth = let(smaller(on.columns - start, format.tile))
        x = view(on.x + start * PANEL)

        def multiply_rows(row: Expr, height: int) -> None:
            stored = values + start * on.rows + row * depth
            weights = widened_run(stored, height * depth, height * format.tile, on.cpu)
            for token, vectors in register_groups(on.vectors, most_vectors(on.cpu, height, height), lanes):
                tile = Tile([on.y + (row + r) * PANEL + token for r in range(height)], vectors, on.cpu)
                with loop(depth) as k:
                    prefetch(stored + k * height + _WEIGHTS_AHEAD)
                    tile.multiply_add(x + k * PANEL + token, range(height), weights + k * height)
                tile.store()

        with loop(0, grouped, format.height) as row:
            multiply_rows(row, format.height)
        with loop(grouped, on.rows) as row:
            multiply_rows(row, 1)
