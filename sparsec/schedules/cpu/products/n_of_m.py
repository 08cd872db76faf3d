"""The N:M product. Every loop has a fixed length, and a group's positions come in one load."""

from sparsec.formats.n_of_m import POSITION_BITS, NOfM
from sparsec.schedules.cpu.panels import LINE
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.cpu.products.tile import tiles
from sparsec.schedules.tir import Register, ceil_div, index, let, loop, prefetch, smaller


def multiply(format: NOfM, on: Operands) -> None:
    words, values = on.arrays
    height = format.height
    next_group = Register(index(0))
    with loop(ceil_div(on.columns, format.tile)) as number:
        start = let(number * format.tile)
        groups = let(ceil_div(smaller(on.columns - start, format.tile), format.m))
        with loop(0, on.rows, height) as first:
            members = [let(smaller(first + member, on.rows - 1)) for member in range(height)]
            begin = let(next_group.get())
            next_group.add(groups)
            for member in range(height):
                prefetch(on.x + (start + format.tile) * on.stride + (first + member) * LINE)
            for tile in tiles(on, members, 1, number):
                with loop(groups) as group:
                    x, at = (
                        on.x + let((start + group * format.m) * on.stride + tile.start),
                        let((begin + group) * height),
                    )
                    own = [let(index(words[at + member])) for member in range(height)]
                    for slot in range(format.n):
                        for member, word in enumerate(own):
                            position = word >> slot * POSITION_BITS & (1 << POSITION_BITS) - 1
                            weight = values + ((at + member) * format.n + slot)
                            tile.multiply_add(on.feature(x, position), [member], weight)
