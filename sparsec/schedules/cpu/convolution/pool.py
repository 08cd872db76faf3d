"""Pools of any window, on up to three axes. The window is cut down to the image, and taken one axis after another.

An output row first combines the input rows that it covers into one line, and then slides the window along that.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import starmap
from math import inf, prod
from operator import add
from typing import Any

from tvm import tirx

from sparsec.schedules.cpu.convolution.edges import lanes_within, masked_load, store_before
from sparsec.schedules.cpu.convolution.stencil import MOST_STRIDE, largest
from sparsec.schedules.cpu.default.work import larger, spread, unravel
from sparsec.schedules.tir import (
    Expr,
    Function,
    Index,
    Pointer,
    Register,
    ceil_div,
    kernel,
    let,
    loop,
    scratch,
    smaller,
    splat,
)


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

    @property
    def slides(self) -> bool:
        """Whether the lanes are neighbouring windows, and not the pixels of one."""
        return self.strides[2] <= MOST_STRIDE

    @property
    def run(self) -> int:
        """Neighbouring taps of a long window, which are combined once for all the windows that hold them."""
        taps = self.size[2]
        runs = (1 << doublings for doublings in range(taps.bit_length() if self.slides else 1))
        return min(runs, key=lambda run: 2 * self.strides[2] * run.bit_length() + len(self.reads(run)))

    def reads(self, run: int) -> list[tuple[bool, int]]:
        """What makes up a window's row: whether each is a run or a pixel, and its first tap. A maximum may overlap."""
        taps, rest = self.size[2], self.size[2] % run
        last = [(True, taps - run)] * bool(rest) if self.kind == "max" else [(False, taps - 1 - n) for n in range(rest)]
        return [*((run > 1, tap) for tap in range(0, taps - rest, run)), *last]

    def combine(self, first: Expr, second: Expr) -> Expr:
        return (largest if self.kind == "max" else add)(first, second)

    def taps(self, axis: int, start: Expr, size: Expr) -> tuple[Expr, Expr]:
        """The range of those that lie in the image, for a window with this start."""
        edges = (ceil_div(larger(edge - start, 0), self.dilations[axis]) for edge in (0, size))
        first, end = (let(smaller(edge, self.size[axis])) for edge in edges)
        return first, end


@kernel("{pool.kind}_pool")
def pool_kernel(f: Function, pool: Pool) -> None:
    """(planes, *image, *output image, *leading pads, x, y)."""
    lanes, stride = pool.lanes, pool.strides[2]
    planes = f.integer("planes")
    image, result, pads = ([f.integer(name) for _ in range(3)] for name in ("size", "extent", "pad"))
    x, y, width = f.pointer("x"), f.pointer("y"), image[2]
    reach = (result[2] + lanes) * stride + pool.size[2] * pool.dilations[2] if pool.slides else 0
    length = let(larger(reach, pads[2] + width) + lanes)
    counts = scratch(result[2] + lanes)
    with loop(result[2] + lanes) as at:
        first, end = pool.taps(2, at * stride - pads[2], width)
        counts[at] = (end - first).astype("float32")
    with spread(planes * result[0], planes * prod(image) * 4) as slab:
        (plane, z), padded, runs = (
            unravel(slab, [planes, result[0]]),
            scratch(length + lanes),
            scratch(length + lanes),
        )
        with loop(0, length, lanes) as at:
            padded[at] = splat(pool.neutral, lanes)
        line = padded + pads[2]
        front = let(z * pool.strides[0] - pads[0])
        layers = pool.taps(0, front, image[0])
        with loop(result[1]) as row:
            top = let(row * pool.strides[1] - pads[1])
            rows = pool.taps(1, top, image[1])
            corner = x + let(((plane * image[0] + front) * image[1] + top) * width)
            _combine_rows(pool, corner, layers, rows, image, line)
            _combine_runs(pool, padded, runs, reach)
            covered = let(((layers[1] - layers[0]) * (rows[1] - rows[0])).astype("float32"))
            target, step = y + let((slab * result[1] + row) * result[2]), lanes if pool.slides else 1
            with loop(0, result[2], step) as at:
                left = let(at * stride)
                total = (
                    _slide(pool, padded + left, runs + left)
                    if pool.slides
                    else _span(pool, line, let(left - pads[2]), width)
                )
                if pool.kind == "mean":
                    total /= counts.load(at, step) * splat(covered, step)
                elif pool.kind == "padded_mean":
                    total *= splat(1 / prod(pool.size), step)
                if step > 1:  # it may spill into the slab's next row, which is written later
                    store_before(target + at, total, (result[1] - row) * result[2] - at)
                else:
                    target[at] = total


def _combine_rows(pool: Pool, corner: Pointer, layers: Any, rows: Any, image: list[Expr], line: Pointer) -> None:
    _, height, width = image
    with loop(0, width, pool.lanes) as at:
        total, mask = Register(splat(pool.neutral, pool.lanes)), lanes_within(at, width, pool.lanes)
        with loop(*layers) as layer, loop(*rows) as row:
            source = corner + (layer * pool.dilations[0] * height + row * pool.dilations[1]) * width + at
            total.set(pool.combine(total.get(), let(masked_load(source, mask, pool.neutral))))
        line[at] = total.get()


def _combine_runs(pool: Pool, padded: Pointer, runs: Pointer, reach: Index) -> None:
    """Each pass doubles their length."""
    for doubling in range(pool.run.bit_length() - 1):
        source, ahead = runs if doubling else padded, pool.dilations[2] << doubling
        with loop(0, reach - (2 * ahead - pool.dilations[2]), pool.lanes) as at:
            runs[at] = pool.combine(*(let(source.load(at + shift, pool.lanes)) for shift in (0, ahead)))


def _slide(pool: Pool, pixels: Pointer, runs: Pointer) -> Expr:
    """A vector of neighbouring windows."""
    stride, span = pool.strides[2], pool.lanes * pool.strides[2]

    def read(is_run: bool, tap: int) -> Expr:
        loaded = (runs if is_run else pixels).load(tap * pool.dilations[2], span)
        return let(loaded if stride == 1 else tirx.Shuffle([loaded], list(range(0, span, stride))))

    return reduce(lambda total, more: let(pool.combine(total, more)), starmap(read, pool.reads(pool.run)))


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
