"""The CSR product. It stores each output once, but its inputs are not tiled, so they may come from far."""

from sparsec.formats.csr import Csr
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.cpu.products.tile import tiles
from sparsec.schedules.tir import index, let, loop, view


def multiply(format: Csr, on: Operands) -> None:
    starts, columns, values = on.arrays
    with loop(on.rows) as row:
        begin, end = let(index(starts[row])), let(index(starts[row + 1]))
        for tile in tiles(on, [row]):
            with loop(begin, end) as entry:
                tile.multiply_add(view(on.x + index(columns[entry]) * on.stride + tile.start), [0], values + entry)
