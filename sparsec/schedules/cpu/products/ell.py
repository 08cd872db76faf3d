"""The products for ELL, blocked ELL and HYB."""

from dataclasses import replace

from sparsec.formats.ell import Ell
from sparsec.formats.hyb import Hyb
from sparsec.schedules.cpu.panels import PANEL, register_groups
from sparsec.schedules.cpu.products import sliced
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.cpu.products.tile import Tile, most_vectors
from sparsec.schedules.tir import Expr, Register, index, let, loop, smaller, view, when


def multiply(format: Ell, on: Operands) -> Expr:
    """Returns how many blocks it has read."""
    tiles, columns, values = on.arrays
    (tall, wide), height, lanes = format.block, format.height, on.cpu.lanes
    next_step = Register(index(0))
    with loop(tiles[0]) as number:
        x, width = view(on.x + index(tiles[2 * number + 1]) * PANEL), let(index(tiles[2 * number + 2]))
        with when(width > 0), loop(0, on.rows, height * tall) as first:
            members = [let(smaller(first + member * tall, on.rows - tall)) for member in range(height)]
            begin = let(next_step.get())
            next_step.add(width)
            for token, vectors in register_groups(on.vectors, most_vectors(on.cpu, height * tall, tall), lanes):
                tile = Tile([on.y + (row + r) * PANEL + token for row in members for r in range(tall)], vectors, on.cpu)
                with loop(width) as step:
                    for member in range(height):
                        entry = (begin + step) * height + member
                        source = on.feature(x + token, index(columns[entry]), tall)
                        own = range(member * tall, (member + 1) * tall)
                        for column in range(wide):
                            tile.multiply_add(source + column * PANEL, own, values + (entry * wide + column) * tall)
                tile.store()
    return let(next_step.get() * height)


def multiply_hybrid(format: Hyb, on: Operands) -> None:
    tiles, columns, *tail, values = on.arrays
    read = multiply(format.head, replace(on, arrays=(tiles, columns, values)))
    sliced.multiply(format.tail, replace(on, arrays=(*tail, view(values + read))))
