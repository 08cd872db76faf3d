"""The product for register tiles."""

from sparsec.formats.register_tiles import RegisterTiles
from sparsec.schedules.cpu.panels import LINE, PANEL
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.cpu.products.tile import tiles
from sparsec.schedules.tir import Register, index, let, loop, prefetch, view

_TEAMS_AHEAD = 1  # matching makes the order of the rows one that the processor cannot guess


def multiply(format: RegisterTiles, on: Operands) -> None:
    table, rows, lengths, columns, values = on.arrays
    height = format.height
    next_team, next_column, next_value = (Register(index(0)) for _ in range(3))
    with loop(table[0]) as number:
        x = view(on.x + index(table[2 * number + 1]) * on.stride)
        first = let(next_team.get())
        next_team.add(index(table[2 * number + 2]))
        with loop(first, let(next_team.get())) as team:
            members = [let(index(rows[team * height + member])) for member in range(height)]
            loops = []
            for at, subsets in enumerate(format.subsets):
                steps = let(index(lengths[team * height + at]))
                loops.append((subsets, steps, columns + let(next_column.get()), values + let(next_value.get())))
                next_column.add(steps * len(subsets))
                next_value.add(steps * len(subsets) * len(subsets[0]))

            for member in range(height):
                prefetch(x + format.tile * on.stride + ((team - first) * height + member) * LINE)
                ahead = view(on.y + index(rows[(team + _TEAMS_AHEAD) * height + member]) * PANEL)
                for token in range(0, on.width, LINE):
                    prefetch(ahead + token)

            for tile in tiles(on, members[::-1], height, number):  # the copies in a short team come first
                for subsets, steps, own_columns, own_values in loops:
                    with loop(steps) as step:
                        for at, subset in enumerate(subsets):
                            entry = step * len(subsets) + at
                            source = on.feature(x + tile.start, index(own_columns[entry]), len(subset))
                            tile.multiply_add(
                                source, [height - 1 - member for member in subset], own_values + entry * len(subset)
                            )
