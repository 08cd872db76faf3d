"""A convolution with its epilogue, as one kernel. A task is one tile of pixels for one band of output channels."""

from dataclasses import dataclass, replace
from functools import cache

from tvm import tirx

from sparsec.epilogues.sequence import Steps
from sparsec.formats.convolution.csf import Csf
from sparsec.formats.convolution.tiling import Tiling, Window
from sparsec.formats.convolution.winograd import TERMS, Winograd
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.convolution.edges import clamped_start
from sparsec.schedules.cpu.convolution.product import product_routine
from sparsec.schedules.cpu.convolution.results import Results, finishing_routine
from sparsec.schedules.cpu.convolution.sizes import Sizes, declare_sizes
from sparsec.schedules.cpu.convolution.staging import staging_routine
from sparsec.schedules.cpu.convolution.winograd import join_terms, stage_term
from sparsec.schedules.tir import (
    Expr,
    Index,
    Pointer,
    ceil_div,
    divide,
    function,
    index,
    invoke,
    let,
    loop,
    parallel,
    remainder,
    scratch,
    smaller,
    splat,
    when,
)

Upcoming = tuple[Pointer, Index, Index]  # pixels to prefetch, the distance between channels, and how many

_TABLE_WIDTH = 6  # first row, rows, and the four arrays


class Tiles:
    """Cuts the batch's output images into strips, and numbers the tiles that these make up."""

    def __init__(self, tiling: Tiling, sizes: Sizes[Expr]) -> None:
        self.tiling, self.sizes = tiling, sizes
        self._down = let(ceil_div(sizes.out_height, tiling.extent[0]))
        self._across = let(ceil_div(sizes.out_width, tiling.extent[1]))
        self._strips = let(sizes.batch * self._down * self._across)
        self.count = let(ceil_div(self._strips, tiling.strips))

    def tile(self, number: Expr) -> "Tile":
        """The last tile repeats its last strip, if it is short of some."""
        numbers = (let(smaller(number * self.tiling.strips + n, self._strips - 1)) for n in range(self.tiling.strips))
        return Tile(self.tiling, self.sizes, [self._corner(strip) for strip in numbers])

    def _corner(self, strip: Expr) -> tuple[Expr, Expr, Expr]:
        (rows, columns), sizes, line = self.tiling.extent, self.sizes, let(divide(strip, self._across))
        top = clamped_start(remainder(line, self._down) * rows, rows, sizes.out_height)
        left = clamped_start(remainder(strip, self._across) * columns, columns, sizes.out_width)
        return let(divide(line, self._down)), top, left


@dataclass(frozen=True)
class Tile:
    """What any product of a convolution needs before and after it."""

    tiling: Tiling
    sizes: Sizes[Expr]
    corners: list[tuple[Expr, Expr, Expr]]  # each strip's image, row and column in the output

    @property
    def step(self) -> Expr:
        """Output pixels from one vector to the next."""
        return self.sizes.out_width if self.tiling.tall else index(self.tiling.lanes)

    @property
    def is_whole(self) -> Expr:
        """Whether each vector of sums is one vector of the output."""
        rows, columns = self.tiling.extent
        fits = tirx.And(self.sizes.out_height >= rows, self.sizes.out_width >= columns)
        return fits if self.tiling.strips == 1 else tirx.const(False, "bool")

    def stage(self, x: Pointer, first: Expr, count: Expr, staged: Pointer) -> None:
        """These channels, as `tiling.channel_vectors` vectors each."""
        sizes, (down, across) = self.sizes, self.tiling.window.strides
        for number, (image, top, left) in enumerate(self.corners):
            source = x + (image * sizes.channels + first) * sizes.height * sizes.width
            corner = top * down - sizes.pad_top, left * across - sizes.pad_left
            target = staged + number * self.tiling.strip_width
            invoke(staging_routine(self.tiling), source, target, count, sizes.height, sizes.width, *corner)

    def upcoming(self, x: Pointer, done: Expr, inputs: Expr, most: int) -> Upcoming:
        """What a pointwise layer stages next: more channels of these pixels, or the first of the next pixels.

        Each channel is a short run of its own, which is more streams than the processor's prefetcher follows.
        """
        sizes, (image, _, left) = self.sizes, self.corners[0]
        if self.tiling.tall or self.tiling.window != Window((1, 1)):
            return x, 0, 0
        plane, more = sizes.height * sizes.width, done < inputs
        ahead = tirx.Select(more, done * plane, index(self.tiling.extent[1]))
        channels = smaller(tirx.Select(more, inputs - done, inputs), most)
        return x + image * sizes.channels * plane + left + ahead, plane, channels

    def placed(self, results: Results, row: Expr, strip: int = 0) -> Results:
        image, top, left = self.corners[strip]
        return results.at(row, image * results.outputs * results.plane + top * self.sizes.out_width + left)

    def finish(self, sums: Pointer, results: Results, row: Expr, rows: Expr) -> None:
        """Take fp32 [rows][vectors][lanes] through the epilogue into these output channels."""
        tiling, sizes, width = self.tiling, self.sizes, self.tiling.strip_width
        if tiling.tall:
            vectors = let(smaller(sizes.out_height, tiling.vectors))
            room = let((vectors - 1) * sizes.out_width + smaller(sizes.out_width, width))
        else:
            room = let(smaller(sizes.out_width, tiling.extent[1]))
            vectors = let(ceil_div(room, width))
        for strip in range(tiling.strips):
            placed = self.placed(results, row, strip).arguments
            routine = finishing_routine(results.steps, tiling)
            invoke(routine, sums + strip * width, rows, vectors, self.step, room, *placed)


class _Band:
    """Some output channels of one group, whose tiles of input channels are multiplied in the order of storage."""

    def __init__(self, format: Csf, stored: str, line: Pointer, packed: Pointer, cpu: Cpu) -> None:
        self._format, self._stored, self._cpu = format, stored, cpu
        self.row, self.rows = let(line[0]), let(line[1])
        self._arrays = [packed + let(line[at]) for at in range(2, _TABLE_WIDTH)]
        self._slices = let(ceil_div(self.rows, format.row_multiple))
        tiling = format.tiling
        self._staging = scratch(tiling.staged_vectors(format.channels) * tiling.lanes)
        for number in range(tiling.vectors):
            self._staging[number * tiling.lanes] = splat(0.0, tiling.lanes)
        self.staged = self._staging + tiling.vectors * tiling.lanes
        self._cursor = scratch(2, "int64")
        self._cursor[0] = self._cursor[1] = index(0)

    def multiply(
        self, sums: Pointer, adding: Expr, finishing: Index, step: Index, upcoming: Upcoming, results: Results
    ) -> None:
        """The next tile of channels, times what is in `staged`."""
        routine = product_routine(self._format, self._stored, results.steps, self._cpu)
        state = self._staging, sums, self._cursor, self._slices
        invoke(routine, *state, adding, finishing, step, *upcoming, *self._arrays, *results.arguments)


@cache
def convolution_kernel(format: Csf | Winograd, stored: str, steps: Steps, cpu: Cpu) -> tirx.PrimFunc:
    """(*sizes, groups, bands, x, band table, packed data, the steps' constants, *operands, y)."""
    with function(f"{format.name}_convolution", (format, stored, steps, cpu)) as f:
        sizes = declare_sizes(f)
        groups, bands, x = f.integer("groups"), f.integer("bands"), f.pointer("x")
        table, packed = f.pointer("table", "int64"), f.pointer("packed", "uint8")
        results = Results.declare(f, steps, sizes.outputs, sizes.out_height * sizes.out_width)
        tiles, inputs = Tiles(format.tiling, sizes), let(divide(sizes.channels, groups))
        # Neighbouring tasks share a band, so that its weights stay in the L2 cache.
        with parallel(bands * tiles.count) as task:
            line, tile = table + let(divide(task, tiles.count) * _TABLE_WIDTH), tiles.tile(remainder(task, tiles.count))
            band = _Band(format if isinstance(format, Csf) else format.term, stored, line, packed, cpu)
            source = x + let(divide(band.row * groups, sizes.outputs) * inputs * sizes.height * sizes.width)
            sums = scratch(band.rows * format.tiling.vectors * format.tiling.lanes)
            if isinstance(format, Csf):
                _convolve(format, tile, band, source, inputs, sums, results)
            else:
                _convolve_pairs(format, tile, band, source, inputs, sums, results)
    return f.built


def _convolve(format: Csf, tile: Tile, band: _Band, x: Pointer, inputs: Expr, sums: Pointer, results: Results) -> None:
    whole, placed = let(tile.is_whole), tile.placed(results, band.row)
    with loop(0, inputs, format.channels) as done:
        count = let(smaller(inputs - done, format.channels))
        tile.stage(x, done, count, band.staged)
        band.multiply(
            sums,
            done,
            tirx.And(whole, done + count == inputs),
            tile.step,
            tile.upcoming(x, done + count, inputs, format.channels),
            placed,
        )
    with when(tirx.Not(whole)):
        tile.finish(sums, results, band.row, band.rows)


def _convolve_pairs(
    format: Winograd, tile: Tile, band: _Band, x: Pointer, inputs: Expr, sums: Pointer, results: Results
) -> None:
    lanes = format.tiling.lanes
    size = let(band.rows * format.term.tiling.vectors * lanes)
    rows, terms = scratch(format.channels * format.tiling.channel_vectors * lanes), scratch(TERMS * size)
    with loop(0, inputs, format.channels) as done:
        count = let(smaller(inputs - done, format.channels))
        tile.stage(x, done, count, rows)
        for term in range(TERMS):
            stage_term(format, term, rows, count, band.staged)
            band.multiply(terms + term * size, done, 0, 0, (x, 0, 0), replace(results, steps=Steps.of(()), operands=()))
    join_terms(format, terms, band.rows, sums)
    tile.finish(sums, results, band.row, band.rows)
