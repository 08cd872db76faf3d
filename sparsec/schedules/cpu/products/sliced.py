"""The product for sliced ELL and BSR."""

from sparsec.formats.sliced import Sliced
from sparsec.schedules.cpu.panels import LINE, PANEL, register_groups
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.cpu.products.tile import Tile, most_vectors
from sparsec.schedules.tir import Register, index, let, loop, prefetch, view

_SLICES_AHEAD = 2  # sorting makes the order of the rows one that the processor cannot guess
_VALUES_AHEAD = 256


def multiply(format: Sliced, on: Operands) -> None:
    tiles, rows, lengths, columns, values = on.arrays
    (tall, wide), height, lanes = format.block, format.height, on.cpu.lanes
    next_slice, next_step = Register(index(0)), Register(index(0))
    with loop(tiles[0]) as number:
        x = view(on.x + index(tiles[2 * number + 1]) * PANEL)
        first = let(next_slice.get())
        next_slice.add(index(tiles[2 * number + 2]))
        with loop(first, let(next_slice.get())) as at:
            members = [let(index(rows[at * height + member])) for member in range(height)]
            begin = let(next_step.get())
            next_step.add(index(lengths[at]))
            end = let(next_step.get())

            prefetch(values + begin * height * tall * wide + _VALUES_AHEAD)
            for member in range(height):
                prefetch(x + format.tile * PANEL + ((at - first) * height + member) * LINE)
                ahead = view(on.y + index(rows[(at + _SLICES_AHEAD) * height + member]) * PANEL)
                for token in range(0, on.vectors * lanes, LINE):
                    prefetch(ahead + token)

            for token, vectors in register_groups(on.vectors, most_vectors(on.cpu, height * tall, tall), lanes):
                tile = Tile([on.y + (row + r) * PANEL + token for row in members for r in range(tall)], vectors, on.cpu)
                with loop(begin, end) as step:
                    for member in range(height):
                        entry = step * height + member
                        source = view(x + token + index(columns[entry]) * PANEL)
                        own = range(member * tall, (member + 1) * tall)
                        for column in range(wide):
                            tile.multiply_add(source + column * PANEL, own, values + (entry * wide + column) * tall)
                tile.store()
