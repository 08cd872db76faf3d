"""Pools of any window, on up to three axes. The window is cut down to the image, and taken one axis after another.

An output row first combines the input rows that it covers into one line, and then slides the window along that.
"""

from dataclasses import dataclass
from functools import cache, reduce
from math import inf, prod
from operator import add
from typing import Any

from tvm import tirx

from sparsec.schedules.cpu.convolution.edges import lanes_within, masked_load, store_before
from sparsec.schedules.cpu.convolution.stencil import MOST_STRIDE, largest
from sparsec.schedules.cpu.default.work import larger, spread, unravel
from sparsec.schedules.tir import Expr, Pointer, Register, ceil_div, function, let, loop, scratch, smaller, splat


@dataclass(frozen=True)
class Pool:
    kind: str  # as a stencil's
    size: tuple[int, ...]  # these three have three axes each
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    lanes: int

    @property
    def neutral(self) -> float:
        return -inf if self.kind == "max" else 0.0

    def combine(self, first: Expr, second: Expr) -> Expr:
        return (largest if self.kind == "max" else add)(first, second)

    def taps(self, axis: int, start: Expr, size: Expr, before: int = 0) -> tuple[Expr, Expr]:
        """The range of those that lie in the image, or at most so far before it, for a window with this start."""
        edges = (ceil_div(larger(edge - start, 0), self.dilations[axis]) for edge in (-before, size))
        first, end = (let(smaller(edge, self.size[axis])) for edge in edges)
        return first, end


@cache
def pool_kernel(pool: Pool) -> tirx.PrimFunc:
    """(planes, *image, *output image, *leading pads, x, y)."""
    lanes, stride = pool.lanes, pool.strides[2]
    with function(f"{pool.kind}_pool", pool) as f:
        planes = f.integer("planes")
        image, result, pads = ([f.integer(name) for _ in range(3)] for name in ("size", "extent", "pad"))
        x, y, width, margin = f.pointer("x"), f.pointer("y"), image[2], lanes * MOST_STRIDE
        counts = scratch(result[2] + lanes)
        with loop(result[2] + lanes) as at:
            first, end = pool.taps(2, at * stride - pads[2], width)
            counts[at] = (end - first).astype("float32")
        with spread(planes * result[0], planes * prod(image) * 4) as slab:
            (plane, z), line = unravel(slab, [planes, result[0]]), scratch(width + 3 * margin) + margin
            line[-margin] = line[width] = splat(pool.neutral, margin)
            front = let(z * pool.strides[0] - pads[0])
            layers = pool.taps(0, front, image[0])
            with loop(result[1]) as row:
                top = let(row * pool.strides[1] - pads[1])
                rows = pool.taps(1, top, image[1])
                corner = x + let(((plane * image[0] + front) * image[1] + top) * width)
                _combine_rows(pool, corner, layers, rows, image, line)
                covered = let(((layers[1] - layers[0]) * (rows[1] - rows[0])).astype("float32"))
                target, step = y + let((slab * result[1] + row) * result[2]), lanes if stride <= MOST_STRIDE else 1
                with loop(0, result[2], step) as at:
                    total = (_slide if step > 1 else _span)(pool, line, let(at * stride - pads[2]), width)
                    if pool.kind == "mean":
                        total /= counts.load(at, step) * splat(covered, step)
                    elif pool.kind == "padded_mean":
                        total *= splat(1 / prod(pool.size), step)
                    if step > 1:  # it may spill into the slab's next row, which is written later
                        store_before(target + at, total, (result[1] - row) * result[2] - at)
                    else:
                        target[at] = total
    return f.built


def _combine_rows(pool: Pool, corner: Pointer, layers: Any, rows: Any, image: list[Expr], line: Pointer) -> None:
    _, height, width = image
    with loop(0, width, pool.lanes) as at:
        total, mask = Register(splat(pool.neutral, pool.lanes)), lanes_within(at, width, pool.lanes)
        with loop(*layers) as layer, loop(*rows) as row:
            source = corner + (layer * pool.dilations[0] * height + row * pool.dilations[1]) * width + at
            total.set(pool.combine(total.get(), let(masked_load(source, mask, pool.neutral))))
        line[at] = total.get()


def _slide(pool: Pool, line: Pointer, left: Expr, width: Expr) -> Expr:
    """A vector of neighbouring windows."""
    stride, total = pool.strides[2], Register(splat(pool.neutral, pool.lanes))
    with loop(*pool.taps(2, left, width, (pool.lanes - 1) * stride)) as tap:
        pixels = line.load(left + tap * pool.dilations[2], pool.lanes * stride)
        picked = pixels if stride == 1 else tirx.Shuffle([pixels], list(range(0, pool.lanes * stride, stride)))
        total.set(pool.combine(total.get(), let(picked)))
    return total.get()


def _span(pool: Pool, line: Pointer, left: Expr, width: Expr) -> Expr:
    """One window, whose own pixels fill the lanes."""
    (first, end), lanes = pool.taps(2, left, width), pool.lanes
    total = Register(splat(pool.neutral, lanes))
    with loop(first, end, lanes if pool.dilations[2] == 1 else 1) as tap:
        mask = lanes_within(0, end - tap if pool.dilations[2] == 1 else 1, lanes)
        pixels = masked_load(line + left + tap * pool.dilations[2], mask, pool.neutral)
        total.set(pool.combine(total.get(), let(pixels)))

    def halved(vector: Expr, half: int) -> Expr:
        return let(pool.combine(*(let(tirx.Shuffle([vector], list(range(at, at + half)))) for at in (0, half))))

    return reduce(halved, (lanes >> times for times in range(1, lanes.bit_length())), let(total.get()))
