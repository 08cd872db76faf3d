"""The N:M product. Every loop has a fixed length, and a group's positions come in one load."""

from sparsec.formats.n_of_m import POSITION_BITS, NOfM
from sparsec.schedules.cpu.panels import LINE, PANEL, register_groups
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.cpu.products.tile import Tile, most_vectors
from sparsec.schedules.tir import Register, ceil_div, index, let, loop, prefetch, smaller


def multiply(format: NOfM, on: Operands) -> None:
    words, values = on.arrays
    height, lanes = format.height, on.cpu.lanes
    next_group = Register(index(0))
    with loop(0, on.columns, format.tile) as start:
        groups = let(ceil_div(smaller(on.columns - start, format.tile), format.m))
        with loop(0, on.rows, height) as first:
            members = [let(smaller(first + member, on.rows - 1)) for member in range(height)]
            begin = let(next_group.get())
            next_group.add(groups)
            for member in range(height):
                prefetch(on.x + (start + format.tile) * PANEL + (first + member) * LINE)
            for token, vectors in register_groups(on.vectors, most_vectors(on.cpu, height, 1), lanes):
                tile = Tile([on.y + row * PANEL + token for row in members], vectors, on.cpu)
                with loop(groups) as group:
                    x, at = on.x + let((start + group * format.m) * PANEL + token), let((begin + group) * height)
                    own = [let(index(words[at + member])) for member in range(height)]
                    for slot in range(format.n):
                        for member, word in enumerate(own):
                            position = word >> slot * POSITION_BITS & (1 << POSITION_BITS) - 1
                            weight = values + ((at + member) * format.n + slot)
                            tile.multiply_add(on.feature(x, position), [member], weight)
                tile.store()
