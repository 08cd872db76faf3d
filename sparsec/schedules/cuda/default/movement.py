"""Kernels that move elements without computing: concatenation and transposition."""

from math import prod

from tvm import tirx

from sparsec.schedules import tir
from sparsec.schedules.cpu.default.work import unravel
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.device import blocks_of, split, wide

_SIDE = 32
_THREADS = 256


@tir.kernel("concat")
def concat(f: tir.Function, count: int, dtype: str) -> None:
    """Join matrices side by side. Takes them, then their widths, then the number of rows."""
    parts = [f.pointer("x", dtype) for _ in range(count)]
    widths = [f.integer("width") for _ in range(count)]
    rows, y = f.integer("rows"), f.pointer("y", dtype)
    total, start = tir.let(sum(widths)), tir.index(0)
    for part, width in zip(parts, widths, strict=True):
        with device.each(rows * width) as at:
            row, column = split(at, width)
            y[row * total + start + column] = part[at]
        start = tir.let(start + width)


@tir.kernel("transpose")
def transpose(f: tir.Function, outer_rank: int) -> None:
    """Swap two axes of 32-bit elements, through squares in shared memory.

    Takes x, then each other axis's extent and strides in x and y, then x's row count and stride and y's.
    """
    x = f.pointer("x", "uint32")
    outer = [[f.integer(name) for name in ("extent", "x_stride", "y_stride")] for _ in range(outer_rank)]
    rows, x_stride, columns, y_stride = f.integers("rows", "x_stride", "columns", "y_stride")
    y = f.pointer("y", "uint32")
    grid = [*(axis[0] for axis in outer), tir.let(blocks_of(rows, _SIDE)), tir.let(blocks_of(columns, _SIDE))]
    with device.launch(prod(grid), _THREADS) as (block, thread):
        square = device.shared(_SIDE * (_SIDE + 1), "uint32")
        *position, band, strip = unravel(wide(block), grid)
        source, target = (
            pointer + tir.let(sum(at * axis[side] for at, axis in zip(position, outer, strict=True)))
            for side, pointer in ((1, x), (2, y))
        )
        for reading in (True, False):
            with device.shared_out(_SIDE * _SIDE, thread, _THREADS) as item:
                down, along = split(item, _SIDE)[:: 1 if reading else -1]
                row, column, cell = band * _SIDE + down, strip * _SIDE + along, down * (_SIDE + 1) + along
                with tir.when(tirx.all(row < rows, column < columns)):
                    if reading:
                        square[cell] = source[row * x_stride + column]
                    else:
                        target[column * y_stride + row] = square[cell]
            if reading:
                device.barrier()
