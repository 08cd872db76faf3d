"""The product for sliced ELL and BSR."""

from itertools import accumulate

from tvm import tirx

from sparsec.formats.sliced import Sliced
from sparsec.schedules.cpu.panels import LINE, PANEL
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.cpu.products.tile import Tile, tiles
from sparsec.schedules.tir import (
    Expr,
    Pointer,
    Register,
    index,
    let,
    loop,
    prefetch,
    remainder,
    view,
    when,
)

_MOST_ROWS = 4  # more would run out of address registers
_SLICES_AHEAD = 2  # sorting makes the order of the rows one that the processor cannot guess
_VALUES_AHEAD = 256


def bundle_of(format: Sliced, vectors: int, chains: int) -> int:
    """Slices that a narrow panel takes together, to have sums enough. Not those of tall blocks, which can overlap."""
    if format.block[0] > 1:
        return 1
    return max(min(chains // (format.height * vectors), _MOST_ROWS // format.height), 1)


def multiply(format: Sliced, on: Operands) -> None:
    table = on.arrays[0]
    bundle = bundle_of(format, on.vectors, on.encoding.chains)
    next_slice, next_step = Register(index(0)), Register(index(0))
    with loop(table[0]) as number:
        x = view(on.x + index(table[2 * number + 1]) * on.stride)
        first, count = let(next_slice.get()), let(index(table[2 * number + 2]))
        bundled = let(count - remainder(count, bundle))
        with loop(0, bundled, bundle) as at:
            if (format.block, format.height, format.index, bundle) == ((1, 1), 1, "uint8", 1):
                _multiply_row(format, on, x, number, first, at, next_step)
            else:
                _multiply_slices(format, on, x, number, first, at, bundle, next_step)
        if bundle > 1:
            with loop(bundled, count) as at:
                _multiply_slices(format, on, x, number, first, at, 1, next_step)
        next_slice.add(count)


def _multiply_slices(
    format: Sliced, on: Operands, x: Pointer, tile_number: Expr, first: Expr, at: Expr, count: int, next_step: Register
) -> None:
    """The last slice is the shortest: all take its steps together, and then the others finish alone."""
    _, rows, lengths, columns, values = on.arrays
    (tall, wide), height = format.block, format.height
    members = [let(index(rows[(first + at) * height + member])) for member in range(count * height)]
    steps = [let(index(lengths[first + at + number])) for number in range(count)]
    *begins, end = (let(place) for place in accumulate(steps, initial=let(next_step.get())))

    prefetch(values + begins[0] * height * tall * wide + _VALUES_AHEAD)
    for member in range(count * height):
        prefetch(x + format.tile * on.stride + (at * height + member) * LINE)
        ahead = view(on.y + index(rows[(first + at + _SLICES_AHEAD * count) * height + member]) * PANEL)
        for token in range(0, on.width, LINE):
            prefetch(ahead + token)

    for tile in tiles(on, [row + r for row in members for r in range(tall)], tall, tile_number):

        def add(number: int, step: Expr, tile: Tile = tile, x: Pointer = x + tile.start) -> None:
            for member, place in enumerate(_columns_at(columns, (begins[number] + step) * height, height)):
                entry, source = (begins[number] + step) * height + member, on.feature(x, place, tall)
                own = range((number * height + member) * tall, (number * height + member + 1) * tall)
                for column in range(wide):
                    tile.multiply_add(source + column * on.stride, own, values + (entry * wide + column) * tall)

        with loop(steps[-1]) as step:
            for number in range(count):
                add(number, step)
        for number in range(count - 1):
            with loop(steps[-1], steps[number]) as step:
                add(number, step)
    next_step.set(end)


def _multiply_row(
    format: Sliced, on: Operands, x: Pointer, number: Expr, first: Expr, at: Expr, next_step: Register
) -> None:
    """One row fills the registers. Loads limit the loop, so four indices come in one, and the output is read last."""
    _, rows, lengths, columns, values = on.arrays
    begin, steps = let(next_step.get()), let(index(lengths[first + at]))
    prefetch(values + begin + _VALUES_AHEAD)
    prefetch(x + format.tile * on.stride + at * LINE)
    for tile in tiles(on, [let(index(rows[first + at]))], 1, number, late=True):

        def add(entry: Expr, count: int, tile: Tile = tile) -> None:
            for place, column in enumerate(_columns_at(columns, entry, count)):
                tile.multiply_add(on.feature(x, column) + tile.start, [0], values + entry + place)

        with loop(steps >> 2) as quad:
            add(begin + 4 * quad, 4)
        for count in (2, 1):
            with when((steps & count) > 0):
                add(begin + (steps & -2 * count), count)
    next_step.set(begin + steps)


def _columns_at(columns: Pointer, entry: Expr, count: int) -> list[Expr]:
    """Two or four bytes come in one load."""
    if str(columns.buffer.dtype) != "uint8" or count not in (2, 4):
        return [index(columns[entry + at]) for at in range(count)]
    word = let(index(tirx.reinterpret(f"uint{8 * count}", columns.load(entry, count))))
    return [word >> 8 * at & 255 for at in range(count)]
