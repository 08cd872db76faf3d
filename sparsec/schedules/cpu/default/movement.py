"""Kernels that move elements without computing: concatenation and transposition."""

from math import prod

from tvm import tirx

from sparsec.schedules import tir
from sparsec.schedules.cpu.default.work import spread, unravel
from sparsec.schedules.cpu.panel_edges import transpose_routine

_STRIP = 32
_FEW = 4  # rows or columns, of which a square would be too little for a call
_WIDE_STRIP = 1024
_MOST_LOOPS = 8  # in one kernel. LLVM takes minutes over a hundred


@tir.kernel("concat")
def concat(f: tir.Function, count: int, dtype: str) -> None:
    """Join matrices side by side. Takes them, then their widths, then the number of rows."""
    parts = [f.pointer("x", dtype) for _ in range(count)]
    widths = [f.integer("width") for _ in range(count)]
    rows, y = f.integer("rows"), f.pointer("y", dtype)
    total = tir.let(sum(widths))
    with spread(rows, rows * total) as row:
        start = tir.let(row * total)
        for part, width in zip(parts, widths, strict=True):
            if count > _MOST_LOOPS:
                tir.invoke(_copy_routine(dtype), part + row * width, y + start, width)
            else:
                _copy(part + row * width, y + start, width)
            start = tir.let(start + width)


@tir.kernel("copy")
def _copy_routine(f: tir.Function, dtype: str) -> None:
    _copy(f.pointer("x", dtype), f.pointer("y", dtype), f.integer("count"))


def _copy(source: tir.Pointer, target: tir.Pointer, count: tir.Expr) -> None:
    with tir.loop(count) as at:
        target[at] = source[at]


@tir.kernel("transpose")
def transpose(f: tir.Function, outer_rank: int) -> None:
    """Swap two axes of 32-bit elements, one contiguous in x and the other in y, in square tiles.

    Takes x, then each other axis's extent and strides in x and y, then x's row count and stride and y's.
    """
    x = f.pointer("x")
    axes = [(f.integer("extent"), f.integer("x_stride"), f.integer("y_stride")) for _ in range(outer_rank)]
    rows, x_stride, columns, y_stride = f.integers("rows", "x_stride", "columns", "y_stride")
    y = f.pointer("y")
    extents = [extent for extent, _, _ in axes]
    width = tir.let(tirx.Select(rows <= _FEW, tir.index(_WIDE_STRIP), tir.index(_STRIP)))
    grid = [*extents, tir.let(tir.ceil_div(columns, width))]
    with spread(prod(grid), prod(extents) * rows * columns) as unit:
        *position, strip = unravel(unit, grid)
        source = x + tir.let(sum(at * axis[1] for at, axis in zip(position, axes, strict=True)))
        target = y + tir.let(sum(at * axis[2] for at, axis in zip(position, axes, strict=True)))
        left = tir.let(strip * width)
        count = tir.smaller(columns - left, width)

        def by_columns() -> None:
            with tir.loop(columns) as column, tir.loop(rows) as row:
                target[column * y_stride + row] = source[row * x_stride + column]

        def by_squares() -> None:
            with tir.loop(0, rows, _STRIP) as top:
                corner, mirrored = source + (top * x_stride + left), target + (left * y_stride + top)
                height = tir.smaller(rows - top, _STRIP)
                tir.invoke(transpose_routine(), corner, x_stride, mirrored, y_stride, height, count)

        tir.either(columns <= _FEW, by_columns, by_squares)
