"""A convolution with its epilogue, as one kernel. A task is one tile of pixels for one band of output channels."""

from dataclasses import dataclass
from functools import cache

from tvm import tirx

from sparsec.epilogues.sequence import Steps
from sparsec.formats.images.csf import Csf
from sparsec.formats.images.tiling import Tiling
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.images.edges import clamped_start
from sparsec.schedules.cpu.images.product import product_routine
from sparsec.schedules.cpu.images.results import Results, finishing_routine
from sparsec.schedules.cpu.images.sizes import Sizes, declare_sizes
from sparsec.schedules.cpu.images.staging import staging_routine
from sparsec.schedules.tir import (
    Expr,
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
    view,
    when,
)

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


@cache
def convolution_kernel(format: Csf, steps: Steps, cpu: Cpu) -> tirx.PrimFunc:
    """(*sizes, groups, bands, x, band table, packed data, the steps' constants, *operands, y)."""
    tiling = format.tiling
    with function(f"{format.name}_convolution", (format, steps, cpu)) as f:
        sizes = declare_sizes(f)
        groups, bands, x = f.integer("groups"), f.integer("bands"), f.pointer("x")
        table, packed = f.pointer("table", "int64"), f.pointer("packed", "uint8")
        results = Results.declare(f, steps, sizes.outputs, sizes.out_height * sizes.out_width)
        tiles, inputs = Tiles(tiling, sizes), let(divide(sizes.channels, groups))
        # Neighbouring tasks share a band, so that its weights stay in the L2 cache.
        with parallel(bands * tiles.count) as task:
            band, tile = table + let(divide(task, tiles.count) * _TABLE_WIDTH), tiles.tile(remainder(task, tiles.count))
            row, rows = let(band[0]), let(band[1])
            members, lengths, offsets, values = (packed + let(band[2 + number]) for number in range(4))
            members, lengths = view(members, "uint16"), view(lengths, "uint16")
            first_input = let(divide(row * groups, sizes.outputs) * inputs)
            slices, whole = let(ceil_div(rows, format.row_multiple)), let(tile.is_whole)

            staged = scratch(tiling.staged_vectors(format.channels) * tiling.lanes)
            sums, cursor = scratch(rows * tiling.vectors * tiling.lanes), scratch(1, "int64")
            for number in range(tiling.vectors):
                staged[number * tiling.lanes] = splat(0.0, tiling.lanes)
            cursor[0] = index(0)
            placed = tile.placed(results, row).arguments
            with loop(ceil_div(inputs, format.channels)) as number:
                done = let(number * format.channels)
                count = let(smaller(inputs - done, format.channels))
                tile.stage(x, first_input + done, count, staged + tiling.vectors * tiling.lanes)
                modes = done, tirx.And(whole, done + count == inputs), tile.step
                arrays = members + number * slices * format.row_multiple, lengths + number * slices, offsets, values
                invoke(product_routine(format, steps, cpu), staged, sums, cursor, slices, *modes, *arrays, *placed)
            with when(tirx.Not(whole)):
                tile.finish(sums, results, row, rows)
    return f.built
