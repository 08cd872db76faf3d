"""The CSR product. It stores each output once, but its inputs are not tiled, so they may come from far."""

from sparsec.formats.csr import Csr
from sparsec.schedules.cpu.panels import PANEL, register_groups
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.cpu.products.tile import Tile, most_vectors
from sparsec.schedules.tir import index, let, loop, view


def multiply(format: Csr, on: Operands) -> None:
    starts, columns, values = on.arrays
    with loop(on.rows) as row:
        begin, end = let(index(starts[row])), let(index(starts[row + 1]))
        for token, vectors in register_groups(on.vectors, most_vectors(on.cpu, 1, 1), on.cpu.lanes):
            tile = Tile([on.y + row * PANEL + token], vectors, on.cpu)
            with loop(begin, end) as entry:
                tile.multiply_add(view(on.x + index(columns[entry]) * PANEL + token), [0], values + entry)
            tile.store()
