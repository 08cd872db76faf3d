"""Copy planes of levels so that each tap of a window reads its pixels from one run of bytes.

A channel gets a copy for each column of the window and each phase of the vertical stride. A copy is as wide as the
output and has its padding filled in, so the taps below one another read the same copy, some rows further on.
"""

from dataclasses import dataclass

from tvm import tirx

from sparsec.formats.convolution.tiling import Window
from sparsec.ir import Size
from sparsec.schedules.cpu.convolution.sizes import Sizes, declare_sizes
from sparsec.schedules.cpu.integer.dot import shuffle
from sparsec.schedules.cpu.integer.planes import pitch_of
from sparsec.schedules.cpu.panels import PANEL
from sparsec.schedules.tir import (
    Expr,
    Function,
    Index,
    Pointer,
    ceil_div,
    either,
    index,
    kernel,
    let,
    loop,
    parallel,
    smaller,
    splat,
)

_RUN = 32  # bytes that are moved at a time


@dataclass(frozen=True)
class Copies:
    window: Window

    @property
    def phases(self) -> list[int]:
        return sorted({drop % self.window.strides[0] for drop in self._drops})

    @property
    def count(self) -> int:
        return len(self.phases) * self.window.size[1]

    @property
    def taps(self) -> list[tuple[int, int]]:
        """For each, its copy and its first row there."""
        stride, columns = self.window.strides[0], self.window.size[1]
        rows = [(self.phases.index(drop % stride), drop // stride) for drop in self._drops]
        return [(phase * columns + column, row) for phase, row in rows for column in range(columns)]

    def rows(self, sizes: Sizes[Size]) -> Size:
        return sizes.out_height + self.taps[-1][1]

    def pitch(self, sizes: Sizes[Size]) -> Size:
        """With room for stores that run over."""
        return pitch_of(self.rows(sizes) * sizes.out_width + _RUN)

    @property
    def _drops(self) -> range:
        return range(0, self.window.size[0] * self.window.dilations[0], self.window.dilations[0])


@kernel("unfold_planes")
def unfold_kernel(f: Function, window: Window) -> None:
    """(*sizes, planes, grid, copies). The padding is the grid's zero-point."""
    copies, (down, across) = Copies(window), window.strides
    sizes = declare_sizes(f)
    planes, grid, result = f.pointer("planes", "uint8"), f.pointer("grid"), f.pointer("copies", "uint8")
    rows, pitch = let(copies.rows(sizes)), let(copies.pitch(sizes))
    width, pixels = sizes.out_width, let(sizes.height * sizes.width)
    with parallel(sizes.batch * sizes.channels) as channel, loop(window.size[1]) as column:
        source, zero = planes + channel * pitch_of(pixels), let(grid[1].astype("int32").astype("uint8"))
        left = let(column * window.dilations[1] - sizes.pad_left)
        first, end = _inside(left, across, sizes.width, width)
        for number, phase in enumerate(copies.phases):
            target = result + let((channel * copies.count + number * window.size[1] + column) * pitch)
            top = let(phase - sizes.pad_top)

            def by_rows(target: Pointer = target, top: Expr = top) -> None:
                high, low = _inside(top, down, sizes.height, rows)
                _fill(target, 0, high * width, zero)
                with loop(high, low) as row:
                    line = source + ((top + row * down) * sizes.width + left)
                    _copy(target + row * width, line, first, end, across)
                _fill(target, low * width, rows * width, zero)

            def at_once(target: Pointer = target, top: Expr = top) -> None:
                shift = let(top * width + left)
                begin, stop = _inside(shift, 1, pixels, rows * width)
                _fill(target, 0, begin, zero)
                _copy(target, source + shift, begin, stop, 1)
                _fill(target, stop, rows * width, zero)

            if window.strides == (1, 1):
                either(width == sizes.width, at_once, by_rows)
            else:
                by_rows()
            for begin, stop in ((0, first), (end, width)):
                with loop(begin, stop) as outside, loop(rows) as row:
                    target[row * width + outside] = zero


@kernel("max_pool_planes")
def max_pool_kernel(f: Function, window: Window) -> None:
    """(*sizes, copies, planes). The copies must be padded with level 0."""
    copies = Copies(window)
    sizes = declare_sizes(f)
    source, planes = f.pointer("copies", "uint8"), f.pointer("planes", "uint8")
    pitch, pixels = let(copies.pitch(sizes)), let(pitch_of(sizes.out_height * sizes.out_width))
    with parallel(sizes.batch * sizes.channels) as channel, loop(0, pixels, PANEL) as at:
        own, largest = source + (channel * copies.count * pitch + at), splat(0, PANEL, "uint8")
        for copy, row in copies.taps:
            largest = let(tirx.max(largest, own.load(copy * pitch + row * sizes.out_width, PANEL)))
        planes[channel * pixels + at] = largest


def _inside(start: Expr, stride: int, size: Expr, count: Expr) -> tuple[Expr, Expr]:
    """The range of those i below `count` for which 0 <= start + i * stride < size."""
    first, end = (let(smaller(ceil_div(tirx.max(edge - start, index(0)), stride), count)) for edge in (0, size))
    return first, end


def _fill(target: Pointer, first: Index, end: Index, level: Expr) -> None:
    with loop(first, end, _RUN) as at:
        target[at] = splat(level, _RUN)


def _copy(target: Pointer, source: Pointer, first: Expr, end: Expr, stride: int) -> None:
    step = {1: _RUN, 2: _RUN, 3: _RUN // 2, 4: _RUN // 2}.get(stride, 1)  # no load may be over 64 bytes
    with loop(first, end, step) as at:
        if 1 in (stride, step):
            target[at] = source.load(at * stride, step)
        else:
            target[at] = shuffle([source.load(at * stride, step * stride)], range(0, step * stride, stride))
