"""The product for sparse weights in words."""

from tvm import tirx

from sparsec.formats.stream import Stream
from sparsec.schedules.cpu.panels import LINE
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.cpu.products.tile import Tile, tiles
from sparsec.schedules.tir import Expr, Index, Pointer, Register, ceil_div, index, let, loop, prefetch, view, when

_HALVES_AHEAD, _HALVES_IN_A_LINE = 512, 2 * LINE


def multiply(format: Stream, on: Operands) -> None:
    (halves,), height, (unit, head, step) = on.arrays, format.height, format.halves
    values, cursor = view(halves, format.word.dtype), Register(index(0))
    per_half = format.word.inputs // unit

    def add(tile: Tile, x: Pointer, at: Expr, steps: int) -> None:
        for place in range(0, steps * step, step):
            offsets = _offsets(halves + at + (place + height * unit), height * format.offsets, on)
            for row in range(height):
                lines = [view(x + offset) for offset in offsets[row * format.offsets :][: format.offsets]]
                tile.multiply_add(lines, [row], values + (at + place + row * unit) * per_half)
        tile.end_run()

    def multiply_tile(number: Index, first: bool) -> None:
        x, slices = view(on.x + number * format.tile * on.stride), let(index(halves[cursor.get()]))
        cursor.add(unit)
        with loop(slices):
            start = let(cursor.get())
            length, *rows = (let(index(halves[start + at])) for at in range(1 + height))
            cursor.set(start + head + length * step)
            for ahead in range(0, _HALVES_IN_A_LINE * format.offsets * height // 2 + 1, _HALVES_IN_A_LINE):
                prefetch(halves + start + (_HALVES_AHEAD + ahead))
            end = let(cursor.get())
            for tile in tiles(on, rows, 1, number, picks=format.offsets, first=first):
                if format.word.run or height * on.vectors * format.offsets > 8:
                    with loop(start + head, end, step * max(format.word.run, 1)) as at:
                        add(tile, x + tile.start, at, max(format.word.run, 1))
                    continue
                with loop(start + head, end - step, 2 * step) as at:  # a single step is too short for its loop
                    add(tile, x + tile.start, at, 2)
                with when((length & 1) > 0):
                    add(tile, x + tile.start, end - step, 1)

    if format.every_row:
        multiply_tile(0, True)
    with loop(int(format.every_row), ceil_div(on.columns, format.tile)) as number:
        multiply_tile(number, False)


def _offsets(halves: Pointer, count: int, on: Operands) -> list[Expr]:
    """Loads limit a loop of 64-byte vectors, so there two or four offsets come in one."""
    if on.cpu.lanes < 16 or count not in (2, 4):
        return [index(halves[at]) for at in range(count)]
    word = let(tirx.reinterpret(f"uint{16 * count}", halves.load(0, count)))
    return [index((word >> 16 * at).astype("uint16")) for at in range(count)]
