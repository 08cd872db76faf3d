"""The products for ELL, blocked ELL and HYB."""

from dataclasses import replace

from sparsec.formats.ell import Ell
from sparsec.formats.hyb import Hyb
from sparsec.schedules.cpu.products import sliced
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.cpu.products.tile import tiles
from sparsec.schedules.tir import Expr, Register, index, let, loop, smaller, view, when


def multiply(format: Ell, on: Operands) -> Expr:
    """Returns how many blocks it has read."""
    table, columns, values = on.arrays
    (tall, wide), height = format.block, format.height
    next_step = Register(index(0))
    with loop(table[0]) as number:
        x, width = view(on.x + index(table[2 * number + 1]) * on.stride), let(index(table[2 * number + 2]))
        with when(width > 0), loop(0, on.rows, height * tall) as first:
            members = [let(smaller(first + member * tall, on.rows - tall)) for member in range(height)]
            begin = let(next_step.get())
            next_step.add(width)
            for tile in tiles(on, [row + r for row in members for r in range(tall)], tall, number):
                with loop(width) as step:
                    for member in range(height):
                        entry = (begin + step) * height + member
                        source = on.feature(x + tile.start, index(columns[entry]), tall)
                        own = range(member * tall, (member + 1) * tall)
                        for column in range(wide):
                            tile.multiply_add(source + column * on.stride, own, values + (entry * wide + column) * tall)
    return let(next_step.get() * height)


def multiply_hybrid(format: Hyb, on: Operands) -> None:
    table, columns, *tail, values = on.arrays
    read = multiply(format.head, replace(on, arrays=(table, columns, values)))
    sliced.multiply(format.tail, replace(on, arrays=(*tail, view(values + read))))
