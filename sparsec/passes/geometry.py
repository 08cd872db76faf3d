"""A window's run over an image of one or two axes, as the kernels see it: always with two."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import relax, tirx

from sparsec import ir
from sparsec.formats.convolution.tiling import Pair, Window
from sparsec.ir import Size
from sparsec.ops import Convolution
from sparsec.passes.shapes import simplified
from sparsec.schedules.cpu.convolution.sizes import Sizes
from sparsec.schedules.tir import index

POOLS = ("nn.max_pool1d", "nn.max_pool2d", "nn.avg_pool1d", "nn.avg_pool2d")

_USUAL_SIDE, _USUAL_LENGTH = 224, 4096  # what a dynamic image, or a dynamic signal, is planned for


@dataclass(frozen=True)
class Geometry:
    window: Window | None  # None for more than two axes, where the sizes count only pixels
    sizes: Sizes[Size]
    usual_batch: int
    usual_output: Pair


def _geometry(
    x: relax.Expr,
    y: relax.Expr,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[Size],
) -> Geometry:
    """`pads` are those at the start of each axis."""
    (batch, channels, *image), (_, outputs, *result) = ir.shape_of(x), ir.shape_of(y)
    usual = [_usual(size, _USUAL_SIDE if len(image) > 1 else _USUAL_LENGTH) for size in result]
    pointwise = {*window, *strides} == {1} and all(map(tvm_ffi.structural_equal, image, result))
    if pointwise or len(image) > 2:
        sizes = Sizes(batch, channels, 1, math.prod(image), outputs, 1, math.prod(result), 0, 0)
        return Geometry(Window((1, 1)) if pointwise else None, sizes, _usual(batch, 1), (1, math.prod(usual)))
    sizes = Sizes(batch, channels, *_pair(image, 1), outputs, *_pair(result, 1), *_pair(pads, 0))
    planar = Window(_pair(window, 1), _pair(strides, 1), _pair(dilations, 1))
    return Geometry(planar, sizes, _usual(batch, 1), _pair(usual, 1))


def convolution_geometry(layer: Convolution, x: relax.Expr, y: relax.Expr) -> Geometry:
    return _geometry(x, y, layer.window, layer.strides, layer.dilations, leading_pads(layer, x, y))


def pool_geometry(pool: tvm.ir.Attrs, x: relax.Expr, y: relax.Expr) -> Geometry:
    window, strides, dilations, pads = (
        [int(size) for size in sizes] for sizes in (pool.pool_size, pool.strides, pool.dilation, pool.padding)
    )
    return _geometry(x, y, window, strides, dilations, pads[: len(window)])


def leading_pads(layer: Convolution, x: relax.Expr, y: relax.Expr) -> list[Size]:
    if not layer.same:
        return list(layer.pads[: len(layer.window)])
    axes = zip(ir.shape_of(x)[2:], ir.shape_of(y)[2:], layer.window, layer.strides, layer.dilations, strict=True)
    totals = ((count - 1) * stride + (taps - 1) * dilation + 1 - size for size, count, taps, stride, dilation in axes)
    return [simplified((tirx.max(index(total), index(0)) + int(layer.same == "lower")) // 2) for total in totals]


def _pair(values: Sequence[Size], filler: int) -> tuple[Size, Size]:
    first, second = [filler, *values][-2:]
    return first, second


def _usual(size: Size, guess: int) -> int:
    if not isinstance(size, int):
        size = simplified(tvm_ffi.structural_map(size, (tvm.ir.Var, lambda _: index(guess)), order="post"))
    return max(size, 1) if isinstance(size, int) else guess
