"""A window's run over an image, as the kernels see it: planes of two axes, stacked along a third."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from sparsec import ir
from sparsec.formats.convolution.tiling import Pair, Window
from sparsec.ir import Size
from sparsec.ops import Convolution
from sparsec.passes.shapes import simplified
from sparsec.schedules.cpu.convolution.sizes import Depth, Sizes
from sparsec.schedules.tir import index

POOLS = tuple(f"nn.{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3))

_USUAL_SIDES = {1: 4096, 2: 224}  # what a dynamic signal or image is planned for
_USUAL_VOLUME_SIDE = 64
_NO_AXIS = (1, 1, 0, 1, 1, 1)  # input, output, pad, taps, stride, dilation


@dataclass(frozen=True)
class Geometry:
    window: Window  # within a plane
    sizes: Sizes[Size]
    usual: Sizes[int]  # those that are planned for
    depth: Depth[Size]
    usual_depth: Depth[int]
    layers: range  # the window's planes, counted from its first
    rank: int  # of the image; beyond 3, only the count of pixels means anything

    @property
    def is_planar(self) -> bool:
        return self.rank <= 2

    @property
    def usual_batch(self) -> int:
        """Of output planes."""
        return self.usual.batch * self.usual_depth.outputs

    @property
    def usual_output(self) -> Pair:
        return self.usual.out_height, self.usual.out_width

    def shifts(self, part: Window) -> np.ndarray:
        """Where each such part of the window starts: its plane, row and column."""
        axes = zip(self.window.size, part.size, self.window.dilations, strict=True)
        starts = (range(0, whole * dilation, own * dilation) for whole, own, dilation in axes)
        return np.stack(np.meshgrid(self.layers, *starts, indexing="ij"), axis=-1).reshape(-1, 3).astype(np.int64)


def _geometry(
    x: relax.Expr,
    y: relax.Expr,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[Size],
) -> Geometry:
    """`pads` are those at the start of each axis. Last axes that the window leaves as they are become one."""
    (batch, channels, *image), (_, outputs, *result) = ir.shape_of(x), ir.shape_of(y)
    guess = _USUAL_SIDES.get(len(image), _USUAL_VOLUME_SIDE)
    axes: list[Any] = list(zip(image, result, pads, window, strides, dilations, strict=True))
    idle = [taps == step == 1 and tvm_ffi.structural_equal(size, count) for size, count, _, taps, step, _ in axes]
    flat = (math.prod(image), math.prod(result), 0, 1, 1, 1)
    if all(idle):
        axes = [flat]
    elif len(axes) == 3 and all(idle[1:]):
        axes = [axes[0], _NO_AXIS, (math.prod(image[1:]), math.prod(result[1:]), 0, 1, 1, 1)]
    rank = len(axes)
    deep, down, across = [_NO_AXIS, _NO_AXIS, *(axes if rank <= 3 else [flat])][-3:]
    (height, width), output, leading, *shape = zip(down, across, strict=True)
    sizes, depth = (
        Sizes(batch, channels, height, width, outputs, *output, *leading),
        Depth(deep[0], deep[1], deep[2], deep[4]),
    )
    usual = Sizes(_usual(batch, 1), *(_usual(size, guess) for size in sizes[1:]))
    usual = usual._replace(**{name: max(getattr(usual, name), 1) for name in ("batch", "out_height", "out_width")})
    usual_depth = Depth(*(_usual(size, guess) for size in depth))
    layers = range(0, deep[3] * deep[5], deep[5])
    return Geometry(Window(*shape), sizes, usual, depth, usual_depth, layers, rank)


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


def _usual(size: Size, guess: int) -> int:
    if not isinstance(size, int):
        size = simplified(tvm_ffi.structural_map(size, (tvm.ir.Var, lambda _: index(guess)), order="post"))
    return max(size, 0) if isinstance(size, int) else guess
