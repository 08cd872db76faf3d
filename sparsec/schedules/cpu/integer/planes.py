"""Planes, the layout of the images between integer convolutions: [batch * channels][pixels, rounded up to 64].

A plane holds uint8 levels if its values lie on a grid, and else fp32. A grid is two fp32: the scale and the zero-point.
"""

from sparsec.schedules.cpu.integer.dot import Dot
from sparsec.schedules.cpu.integer.quantiser import Extremes, Quantiser, fitted_grid
from sparsec.schedules.cpu.panels import PANEL
from sparsec.schedules.tir import (
    Expr,
    Function,
    Index,
    Pointer,
    ceil_div,
    divide,
    kernel,
    let,
    loop,
    parallel,
    remainder,
    smaller,
    splat,
)

_SCANNED_TOGETHER = 1 << 14


def pitch_of(pixels: Index) -> Index:
    return ceil_div(pixels, PANEL) * PANEL


def read_plane(plane: Pointer, at: Index, lanes: int, scale: Expr, zero_point: Expr) -> Expr:
    """As fp32. The grid matters only to levels."""
    values = plane.load(at, lanes)
    if str(plane.buffer.dtype) == "float32":
        return values
    steps = values.astype(f"int32x{lanes}" if lanes > 1 else "int32") - splat(zero_point.astype("int32"), lanes)
    return steps.astype(f"float32x{lanes}" if lanes > 1 else "float32") * splat(scale, lanes)


@kernel("to_planes")
def to_planes_kernel(f: Function, dtype: str, dot: Dot) -> None:
    """(planes, pixels, image, grid, result)."""
    planes, pixels = f.integer("planes"), f.integer("pixels")
    image, grid, result = f.pointer("image"), f.pointer("grid"), f.pointer("result", dtype)
    pitch, step = let(pitch_of(pixels)), 4 * dot.lanes
    with parallel(planes) as plane:
        source, target = image + plane * pixels, result + plane * pitch
        quantiser = Quantiser(let(grid[0]), let(grid[1]), dot)
        with loop(0, pixels, step) as at:
            # Vectors past the last pixel may hold anything, but must not be read from far beyond it.
            vectors = [source.load(smaller(at + v, pixels), dot.lanes) for v in range(0, step, dot.lanes)]
            if dtype == "uint8":
                target[at] = quantiser.levels(vectors)
            else:
                for number, vector in enumerate(vectors):
                    target[at + number * dot.lanes] = vector


@kernel("from_planes")
def from_planes_kernel(f: Function, dtype: str, lanes: int) -> None:
    """(planes, pixels, source, grid, image)."""
    planes, pixels = f.integer("planes"), f.integer("pixels")
    source, grid, image = f.pointer("source", dtype), f.pointer("grid"), f.pointer("image")
    pitch, whole = let(pitch_of(pixels)), let(pixels - remainder(pixels, lanes))
    with parallel(planes) as plane:
        scale, zero_point = let(grid[0]), let(grid[1])
        for first, end, step in ((0, whole, lanes), (whole, pixels, 1)):
            with loop(first, end, step) as at:
                image[plane * pixels + at] = read_plane(source + plane * pitch, at, step, scale, zero_point)


@kernel("fit_grid")
def fit_grid_kernel(f: Function, dot: Dot) -> None:
    """(count, values, grid): DynamicQuantizeLinear's grid."""
    count, values, grid = f.integer("count"), f.pointer("values"), f.pointer("grid")

    def scan(part: Expr, extremes: Extremes) -> None:
        first = let(part * _SCANNED_TOGETHER)
        end = let(smaller(first + _SCANNED_TOGETHER, count))
        whole = let(divide(end, extremes.lanes) * extremes.lanes)
        with loop(first, whole, extremes.lanes) as at:
            extremes.show(values.load(at, extremes.lanes))
        with loop(whole, end) as at:
            extremes.show(splat(values[at], extremes.lanes))

    grid[0], grid[1] = fitted_grid(let(ceil_div(count, _SCANNED_TOGETHER)), scan, dot.lanes)
