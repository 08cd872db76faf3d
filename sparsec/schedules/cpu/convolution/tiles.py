"""The output's tiles of pixels, and what any product of a convolution needs before and after it."""

from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from sparsec.formats.convolution.tiling import Tiling, Window
from sparsec.schedules.cpu.convolution.edges import clamped_start, within
from sparsec.schedules.cpu.convolution.results import Results, finishing_routine
from sparsec.schedules.cpu.convolution.sizes import Depth, Sizes
from sparsec.schedules.cpu.convolution.staging import staging_routine
from sparsec.schedules.tir import Expr, Index, Pointer, ceil_div, divide, index, invoke, let, remainder, smaller

Upcoming = tuple[Pointer, Index, Index]  # pixels to prefetch, the distance between channels, and how many


@dataclass(frozen=True)
class Strip:
    """Its place in the output."""

    image: Expr
    plane: Expr
    top: Expr
    left: Expr
    overlap: Expr  # its first rows, which the strip above holds too
    height: Expr  # of the rows of its phase


class Tiles:
    """Cuts the batch's output planes into strips, and numbers the tiles that these make up.

    A strip's rows lie `apart`, so that under a dilated window they read the same inputs. Each phase has its own strips.
    """

    def __init__(self, tiling: Tiling, sizes: Sizes[Expr], depth: Depth[Expr], spread: int, apart: Expr) -> None:
        self.tiling, self.sizes, self.depth, self._spread, self._apart = tiling, sizes, depth, spread, apart
        self._columns = let(ceil_div(sizes.out_width, spread))
        self._down = let(ceil_div(ceil_div(sizes.out_height, apart), tiling.extent[0]))
        self._across = let(ceil_div(self._columns, tiling.extent[1]))
        self._strips = let(sizes.batch * depth.outputs * apart * self._down * self._across)
        self.count = let(ceil_div(self._strips, tiling.strips))

    def tile(self, number: Expr) -> "Tile":
        """The last tile repeats its last strip, if it is short of some."""
        numbers = (let(smaller(number * self.tiling.strips + n, self._strips - 1)) for n in range(self.tiling.strips))
        return Tile(
            self.tiling, self.sizes, self.depth, [self._strip(strip) for strip in numbers], self._spread, self._apart
        )

    def _strip(self, number: Expr) -> Strip:
        (rows, columns), sizes, line = self.tiling.extent, self.sizes, let(divide(number, self._across))
        own, phases = let(remainder(line, self._down) * rows), let(divide(line, self._down))
        phase, plane = let(remainder(phases, self._apart)), let(divide(phases, self._apart))
        height = let(ceil_div(sizes.out_height - phase, self._apart))
        first = clamped_start(own, rows, height)
        top = let(phase + first * self._apart)
        left = clamped_start(remainder(number, self._across) * columns, columns, self._columns)
        image = let(divide(plane, self.depth.outputs))
        return Strip(image, let(plane - image * self.depth.outputs), top, left, let(own - first), height)


@dataclass(frozen=True)
class Tile:
    """A shift is where a part of the window starts: its plane, row and column."""

    tiling: Tiling
    sizes: Sizes[Expr]
    depth: Depth[Expr]
    strips: list[Strip]
    spread: int  # output pixels, side by side, that a lane stands for
    apart: Expr

    @property
    def step(self) -> Expr:
        """Output pixels from one vector to the next."""
        return self.sizes.out_width * self.apart if self.tiling.tall else index(self.tiling.lanes)

    @property
    def pitch(self) -> Expr:
        """Input pixels from one channel to the next."""
        return self.depth.inputs * self.sizes.height * self.sizes.width

    @property
    def is_whole(self) -> Expr:
        """Whether each vector of sums is one vector of the output."""
        rows, columns = self.tiling.extent
        fits = tirx.And(self.strips[0].height >= rows, self.sizes.out_width >= columns)
        return fits if self.tiling.strips == 1 else tirx.const(False, "bool")

    def sees(self, shift: Pointer) -> Expr:
        """Whether that part of the window reaches anything but padding."""
        (rows, columns), sizes = self.tiling.reach, self.sizes

        def seen(plane: Expr, top: Expr, left: Expr) -> Expr:
            inside = (
                within(top + rows - 1, sizes.height + rows - 1),
                within(left + columns - 1, sizes.width + columns - 1),
            )
            return tirx.all(within(plane, self.depth.inputs), *inside)

        return reduce(tirx.Or, (seen(*self._corner(strip, shift)) for strip in self.strips))

    def stage(self, x: Pointer, shift: Pointer, first: Expr, count: Expr, staged: Pointer) -> None:
        """These channels, as `tiling.channel_vectors` vectors each."""
        sizes = self.sizes
        for number, strip in enumerate(self.strips):
            plane, top, left = self._corner(strip, shift)
            source = x + (strip.image * sizes.channels + first) * self.pitch + plane * sizes.height * sizes.width
            height = tirx.Select(within(plane, self.depth.inputs), sizes.height, index(0))
            target = staged + number * self.tiling.strip_width
            invoke(staging_routine(self.tiling), source, target, count, self.pitch, height, sizes.width, top, left)

    def upcoming(self, x: Pointer, shift: Pointer, done: Expr, inputs: Expr, most: int) -> Upcoming:
        """What a pointwise layer stages next: more channels of these pixels, or the first of the next pixels.

        Each channel is a short run of its own, which is more streams than the processor's prefetcher follows.
        """
        sizes, strip, more = self.sizes, self.strips[0], done < inputs
        if self.tiling.tall or self.tiling.window != Window((1, 1)):
            return x, 0, 0
        plane, top, left = self._corner(strip, shift)
        corner = strip.image * sizes.channels * self.pitch + (plane * sizes.height + top) * sizes.width + left
        ahead = tirx.Select(more, done * self.pitch, index(self.tiling.extent[1]))
        return x + corner + ahead, self.pitch, smaller(tirx.Select(more, inputs - done, inputs), most)

    def placed(self, results: Results, row: Expr, number: int = 0) -> Results:
        strip, sizes = self.strips[number], self.sizes
        pixel = (strip.plane * sizes.out_height + strip.top) * sizes.out_width + strip.left * self.spread
        return results.at(row, strip.image * results.outputs * results.plane + pixel)

    def finish(self, sums: Pointer, results: Results, row: Expr, rows: Expr) -> None:
        """Take fp32 [rows][vectors][lanes] through the epilogue into these output channels.

        A row that two strips hold is left to the upper one: they may round it differently, and be on two threads.
        """
        tiling, sizes, width = self.tiling, self.sizes, self.tiling.strip_width * self.spread
        for number, strip in enumerate(self.strips):
            rest = let(sizes.out_width - strip.left * self.spread)
            if tiling.tall:
                vectors = let(smaller(strip.height, tiling.vectors))
                room = let((vectors - 1) * self.step + smaller(rest, width))
            else:
                room = let(smaller(rest, tiling.extent[1]))
                vectors = let(ceil_div(room, width))
            # In an image narrower than the strip, a vector may spill into the next row, which the next one overwrites.
            columns = tirx.Select(tirx.And(strip.left == 0, self.apart == 1), index(width), rest)
            placed, routine = self.placed(results, row, number), finishing_routine(results.steps, tiling, self.spread)
            invoke(
                routine,
                sums + number * width,
                rows,
                strip.overlap,
                vectors,
                self.step,
                columns,
                room,
                *placed.arguments,
            )

    def _corner(self, strip: Strip, shift: Pointer) -> tuple[Expr, Expr, Expr]:
        """Where the strip's first window has that part, in the input."""
        down, across = self.tiling.window.strides
        plane = strip.plane * self.depth.stride - self.depth.pad + shift[0]
        top, left = divide(strip.top * down, self.apart) - self.sizes.pad_top, strip.left * across - self.sizes.pad_left
        return let(plane), let(top + shift[1]), let(left + shift[2])
