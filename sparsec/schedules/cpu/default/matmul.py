"""The batched product of two fp32 activations."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from math import prod

from tvm import tirx

from sparsec.hardware import Cpu
from sparsec.schedules import tir
from sparsec.schedules.cpu.default.rows import fold
from sparsec.schedules.cpu.default.work import larger, spread, unravel
from sparsec.schedules.tir import Expr, Index, Pointer

_ROWS = 6
_BAND = 32 * _ROWS  # rows that share one packed strip of the right operand
_FEW = 3
_DEEP = 128  # dot products this long cost little more than their multiplications
_STRIPS = 512, 8192  # the least and most columns. Long runs are read faster, while their sums stay near the L1 cache
_TERMS = 8  # that are added to a sum at once


@cache
def matmul(batch_rank: int, cpu: Cpu) -> tirx.PrimFunc:
    """Takes a and b, then each batch axis's extent and its strides in a and in b, then rows, depth and columns."""
    with tir.function("matmul", (batch_rank, cpu.lanes, cpu.registers)) as f:
        a, b = f.pointer("a"), f.pointer("b")
        axes = [(f.integer("extent"), f.integer("a_stride"), f.integer("b_stride")) for _ in range(batch_rank)]
        rows, depth, columns, y = f.integer("rows"), f.integer("depth"), f.integer("columns"), f.pointer("y")
        product = _Product(a, b, y, axes, rows, depth, columns)
        # A tile would be mostly empty for a vector, and packing would cost as much as multiplying.
        tir.either(
            tirx.And(columns <= tirx.Select(depth >= _DEEP, 2 * _FEW, _FEW), depth >= cpu.lanes),
            lambda: _by_dot_products(product, cpu.lanes),
            lambda: tir.either(rows <= _FEW, lambda: _by_rows(product), lambda: _by_tiles(product, cpu)),
        )
    return f.built


@dataclass(frozen=True)
class _Product:
    a: Pointer
    b: Pointer
    y: Pointer
    axes: Sequence[tuple[Expr, Expr, Expr]]
    rows: Expr
    depth: Expr
    columns: Expr

    @contextmanager
    def parts(
        self, bands: Index, strips: Index, cost: Index
    ) -> Iterator[tuple[Pointer, Pointer, Pointer, Index, Index]]:
        """In parallel: the three matrices, a band and a strip. So many multiplications cost one element's reading."""
        extents = [extent for extent, _, _ in self.axes]
        grid = [tir.let(size) for size in (prod(extents), bands, strips)]
        with spread(prod(grid), tir.divide(grid[0] * self.rows * self.depth * self.columns, cost)) as unit:
            batch, band, strip = unravel(unit, grid)
            pairs = list(zip(unravel(batch, extents), self.axes, strict=True))
            left, right = (tir.let(sum(at * axis[side] for at, axis in pairs)) for side in (1, 2))
            yield self.a + left, self.b + right, self.y + tir.let(batch * self.rows * self.columns), band, strip


def _by_tiles(product: _Product, cpu: Cpu) -> None:
    rows, depth, columns, vectors = product.rows, product.depth, product.columns, cpu.registers // 8
    width = vectors * cpu.lanes
    with product.parts(tir.ceil_div(rows, _BAND), tir.ceil_div(columns, width), cpu.lanes) as (a, b, y, band, strip):
        used = tir.let(tir.smaller(columns - strip * width, width))
        packed = tir.scratch(larger(depth, 1) * width)
        _pack(b + strip * width, packed, depth, columns, used, width, cpu.lanes)
        tile = tir.scratch(_ROWS * width)
        end = tir.let(tir.smaller((band + 1) * _BAND, rows))
        with tir.loop(band * _BAND, end, _ROWS) as top:
            sources = [a + tir.let(tir.smaller(top + row, end - 1) * depth) for row in range(_ROWS)]
            _multiply(sources, packed, tile, depth, vectors, cpu.lanes)
            with tir.loop(tir.smaller(end - top, _ROWS)) as row:
                _copy(tile + row * width, y + tir.let((top + row) * columns + strip * width), used, width, cpu.lanes)


def _by_dot_products(product: _Product, lanes: int) -> None:
    """For a matrix times a vector, or a few."""
    rows, depth, columns = product.rows, product.depth, product.columns
    with product.parts(tir.ceil_div(rows, _BAND), 1, 1) as (a, b, y, band, _):
        vectors = tir.scratch(columns * depth + 1)
        with tir.loop(columns) as column, tir.loop(depth) as k:
            vectors[column * depth + k] = b[k * columns + column]
        with tir.loop(band * _BAND, tir.smaller((band + 1) * _BAND, rows)) as row, tir.loop(columns) as column:
            left, right = a + tir.let(row * depth), vectors + tir.let(column * depth)
            y[row * columns + column] = fold("sum", depth, lanes, lambda at, n: left.load(at, n) * right.load(at, n))


def _by_rows(product: _Product) -> None:
    """For a vector, or a few, times a matrix, which is read in order."""
    rows, depth, columns = product.rows, product.depth, product.columns
    width = tir.let(
        tir.smaller(tir.ceil_div(larger(columns, 1), tir.thread_count() * _STRIPS[0]) * _STRIPS[0], _STRIPS[1])
    )
    with product.parts(1, tir.ceil_div(columns, width), 1) as (a, b, y, _, strip):
        first, end = tir.let(strip * width), tir.let(tir.smaller((strip + 1) * width, columns))
        with tir.loop(rows) as row, tir.loop(first, end) as column:
            y[row * columns + column] = tir.splat(0.0, 1)
        whole = tir.let(depth - tir.remainder(depth, _TERMS))
        for start, stop, terms in ((0, whole, _TERMS), (whole, depth, 1)):
            with tir.loop(start, stop, terms) as k, tir.loop(rows) as row:
                factors = [tir.let(a[row * depth + k + term]) for term in range(terms)]
                with tir.loop(first, end) as column:
                    added = (factor * b[(k + term) * columns + column] for term, factor in enumerate(factors))
                    y[row * columns + column] = sum(added, y[row * columns + column])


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
