"""A convolution with its epilogue, as one kernel. A task is one tile of pixels for one band of output channels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from tvm import tirx

from sparsec.epilogues.sequence import Steps
from sparsec.formats.convolution.csf import Csf
from sparsec.formats.convolution.winograd import TERMS, Winograd
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.convolution.product import product_routine
from sparsec.schedules.cpu.convolution.results import Results
from sparsec.schedules.cpu.convolution.sizes import declare_depth, declare_sizes
from sparsec.schedules.cpu.convolution.tiles import Tile, Tiles, Upcoming
from sparsec.schedules.cpu.convolution.winograd import join_terms, stage_term
from sparsec.schedules.tir import (
    Expr,
    Index,
    Pointer,
    Register,
    ceil_div,
    divide,
    either,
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

    def skip(self, tiles: Expr) -> None:
        """Pass over so many tiles of channels."""
        first, lengths = let(self._cursor[1]), view(self._arrays[1], "uint16")
        with loop(first, first + tiles * self._slices) as number:
            self._cursor[0] = self._cursor[0] + index(lengths[number])
        self._cursor[1] = first + tiles * self._slices


@dataclass(frozen=True)
class _Task:
    tile: Tile
    band: _Band
    x: Pointer  # at the group's first channel
    inputs: Expr  # channels of the group
    shifts: Pointer
    parts: Expr

    def each_tile(
        self, channels: int, stored_tiles: int, emit: Callable[[Pointer, Expr, Expr, Expr, Expr], None]
    ) -> None:
        """For the parts of the window that see the image, and each tile of channels, which is stored as so many.

        `emit` is given the shift, the first channel, their count, and whether any came before and whether it is last.
        """
        last, started = Register(index(0)), Register(index(0))
        with loop(1, self.parts) as part, when(self.tile.sees(self.shifts + 3 * part)):
            last.set(part)
        final = let(last.get())
        with loop(final + 1) as part:
            shift = self.shifts + 3 * part

            def multiply() -> None:
                with loop(0, self.inputs, channels) as done:
                    count = let(smaller(self.inputs - done, channels))
                    emit(shift, done, count, let(started.get()), tirx.And(part == final, done + count == self.inputs))
                    started.set(index(1))

            def skip() -> None:
                self.band.skip(let(ceil_div(self.inputs, channels) * stored_tiles))

            either(tirx.Or(part == final, self.tile.sees(shift)), multiply, skip)


@cache
def convolution_kernel(format: Csf | Winograd, stored: str, steps: Steps, cpu: Cpu) -> tirx.PrimFunc:
    """(*sizes, *depth, groups, bands, parts, x, shifts, band table, packed data, the steps' constants, *operands, y).

    The layer's window is so many parts of the format's, each at its shift. The weight holds one after another.
    """
    with function(f"{format.name}_convolution", (format, stored, steps, cpu)) as f:
        sizes, depth = declare_sizes(f), declare_depth(f)
        groups, bands, parts = map(f.integer, ("groups", "bands", "parts"))
        x, shifts = f.pointer("x"), f.pointer("shifts", "int64")
        table, packed = f.pointer("table", "int64"), f.pointer("packed", "uint8")
        results = Results.declare(f, steps, sizes.outputs, depth.outputs * sizes.out_height * sizes.out_width)
        tiles, inputs = Tiles(format.tiling, sizes, depth), let(divide(sizes.channels, groups))
        # Neighbouring tasks share a band, so that its weights stay in the L2 cache.
        with parallel(bands * tiles.count) as task:
            line, tile = table + let(divide(task, tiles.count) * _TABLE_WIDTH), tiles.tile(remainder(task, tiles.count))
            band = _Band(format if isinstance(format, Csf) else format.term, stored, line, packed, cpu)
            source = x + let(divide(band.row * groups, sizes.outputs) * inputs * tile.pitch)
            sums = scratch(band.rows * format.tiling.vectors * format.tiling.lanes)
            if isinstance(format, Csf):
                _convolve(format, _Task(tile, band, source, inputs, shifts, parts), sums, results)
            else:
                _convolve_pairs(format, _Task(tile, band, source, inputs, shifts, parts), sums, results)
    return f.built


def _convolve(format: Csf, task: _Task, sums: Pointer, results: Results) -> None:
    tile, band = task.tile, task.band
    whole, placed = let(tile.is_whole), tile.placed(results, band.row)

    def multiply(shift: Pointer, done: Expr, count: Expr, adding: Expr, last: Expr) -> None:
        tile.stage(task.x, shift, done, count, band.staged)
        upcoming = tile.upcoming(task.x, shift, done + count, task.inputs, format.channels)
        band.multiply(sums, adding, tirx.And(whole, last), tile.step, upcoming, placed)

    task.each_tile(format.channels, 1, multiply)
    with when(tirx.Not(whole)):
        tile.finish(sums, results, band.row, band.rows)


def _convolve_pairs(format: Winograd, task: _Task, sums: Pointer, results: Results) -> None:
    tile, band, lanes = task.tile, task.band, format.tiling.lanes
    size, plain = let(band.rows * format.term.tiling.vectors * lanes), replace(results, steps=Steps.of(()), operands=())
    rows, terms = scratch(format.channels * format.tiling.channel_vectors * lanes), scratch(TERMS * size)

    def multiply(shift: Pointer, done: Expr, count: Expr, adding: Expr, _last: Expr) -> None:
        tile.stage(task.x, shift, done, count, rows)
        for term in range(TERMS):
            stage_term(format, term, rows, count, band.staged)
            band.multiply(terms + term * size, adding, 0, 0, (task.x, 0, 0), plain)

    task.each_tile(format.channels, TERMS, multiply)
    join_terms(format, terms, band.rows, sums)
    tile.finish(sums, results, band.row, band.rows)
