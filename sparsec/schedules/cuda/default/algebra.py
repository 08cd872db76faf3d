"""Determinants and Fourier transforms, with a launch or two for each step."""

from tvm import tirx

from sparsec.schedules import tir
from sparsec.schedules.cpu.default.algebra import Transform, exchange_rows, multiple_of_pivot
from sparsec.schedules.cpu.default.work import unravel
from sparsec.schedules.cuda import device


@tir.kernel("determinant")
def determinant(f: tir.Function, dtype: str) -> None:
    x, count, side, pitch = f.pointer("x", dtype), f.integer("count"), f.integer("side"), f.integer("pitch")
    y, room = f.pointer("y", dtype), f.pointer("room", dtype)
    with device.each(count) as number:
        y[number] = tirx.const(1, dtype)
    with device.each(count * side * side) as entry:
        row, column = unravel(entry, [count * side, side])
        room[row * pitch + column] = x[entry]
    with tir.loop(side) as step:
        with device.each(count) as number:
            y[number] = y[number] * exchange_rows(room + tir.let(number * side * pitch), side, pitch, step)
        rest = tir.let(side - 1 - step)
        with device.each(count * rest * rest) as entry:
            number, down, across = unravel(entry, [count, rest, rest])
            matrix, row, column = room + tir.let(number * side * pitch), step + 1 + down, step + 1 + across
            taken = multiple_of_pivot(matrix, pitch, step, row) * matrix[step * pitch + column]
            matrix[row * pitch + column] = matrix[row * pitch + column] - taken


@tir.kernel("butterflies")
def butterflies(f: tir.Function, dtype: str) -> None:
    transform = Transform.declare(f, dtype)
    with device.each(2 * transform.size) as at:
        transform.before(tir.index(0))[at] = transform.x[at]
    with tir.loop(transform.stages) as stage, device.each(transform.size >> 1) as pair:
        group, column = unravel(pair, [1, transform.width(stage)])
        transform.join(stage, tir.index(group), tir.index(column), 1)
