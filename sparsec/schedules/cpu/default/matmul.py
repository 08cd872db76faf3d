"""The batched product of two fp32 activations."""

from functools import cache
from math import prod

from tvm import tirx

from sparsec.hardware import Cpu
from sparsec.schedules import tir
from sparsec.schedules.cpu.default.work import larger, spread, unravel
from sparsec.schedules.tir import Expr, Pointer

_ROWS = 6
_BAND = 32 * _ROWS  # rows that share one packed strip of the right operand


@cache
def matmul(batch_rank: int, cpu: Cpu) -> tirx.PrimFunc:
    """Takes a and b, then each batch axis's extent and its strides in a and in b, then rows, depth and columns."""
    vectors = cpu.registers // 8
    width = vectors * cpu.lanes
    with tir.function("matmul", (batch_rank, cpu.lanes, vectors)) as f:
        a, b = f.pointer("a"), f.pointer("b")
        axes = [(f.integer("extent"), f.integer("a_stride"), f.integer("b_stride")) for _ in range(batch_rank)]
        rows, depth, columns, y = f.integer("rows"), f.integer("depth"), f.integer("columns"), f.pointer("y")
        extents = [extent for extent, _, _ in axes]
        grid = [tir.let(prod(extents)), tir.let(tir.ceil_div(rows, _BAND)), tir.let(tir.ceil_div(columns, width))]
        with spread(prod(grid), tir.divide(grid[0] * rows * depth * columns, cpu.lanes)) as unit:
            batch, band, strip = unravel(unit, grid)
            position = unravel(batch, extents)
            left = a + tir.let(sum(at * axis[1] for at, axis in zip(position, axes, strict=True)))
            right = b + tir.let(sum(at * axis[2] for at, axis in zip(position, axes, strict=True)) + strip * width)
            used = tir.let(tir.smaller(columns - strip * width, width))
            packed = tir.scratch(larger(depth, 1) * width)
            _pack(right, packed, depth, columns, used, width, cpu.lanes)
            tile = tir.scratch(_ROWS * width)
            end = tir.let(tir.smaller((band + 1) * _BAND, rows))
            with tir.loop(band * _BAND, end, _ROWS) as top:
                sources = [left + tir.let(tir.smaller(top + row, end - 1) * depth) for row in range(_ROWS)]
                _multiply(sources, packed, tile, depth, vectors, cpu.lanes)
                with tir.loop(tir.smaller(end - top, _ROWS)) as row:
                    target = y + tir.let((batch * rows + top + row) * columns + strip * width)
                    _copy(tile + row * width, target, used, width, cpu.lanes)
    return f.built


def _pack(source: Pointer, packed: Pointer, depth: Expr, columns: Expr, used: Expr, width: int, lanes: int) -> None:
    with tir.loop(depth) as k:
        with tir.when(used < width):
            for at in range(0, width, lanes):
                packed[k * width + at] = tir.splat(0.0, lanes)
        _copy(source + k * columns, packed + k * width, used, width, lanes)


def _copy(source: Pointer, target: Pointer, used: Expr, width: int, lanes: int) -> None:
    def whole() -> None:
        for at in range(0, width, lanes):
            target[at] = source.load(at, lanes)

    def part() -> None:
        with tir.loop(used) as at:
            target[at] = source[at]

    tir.either(used >= width, whole, part)


def _multiply(sources: list[Pointer], packed: Pointer, tile: Pointer, depth: Expr, vectors: int, lanes: int) -> None:
    sums = [[tir.Register(tir.splat(0.0, lanes)) for _ in range(vectors)] for _ in sources]
    with tir.loop(depth) as k:
        loaded = [tir.let(packed.load((k * vectors + vector) * lanes, lanes)) for vector in range(vectors)]
        for source, row in zip(sources, sums, strict=True):
            scalar = tir.let(tir.splat(source[k], lanes))
            for total, vector in zip(row, loaded, strict=True):
                total.add(scalar * vector)
    for number, total in enumerate(total for row in sums for total in row):
        tile[number * lanes] = total.get()
