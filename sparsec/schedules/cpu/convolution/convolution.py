"""A convolution with its epilogue, as one kernel. A task is one tile of pixels for one band of output channels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from tvm import tirx

from sparsec.epilogues.sequence import Steps
from sparsec.formats.convolution.csf import Csf
from sparsec.formats.convolution.winograd import Winograd
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.convolution.narrowing import narrowing_routine, shares_scales
from sparsec.schedules.cpu.convolution.product import product_routine
from sparsec.schedules.cpu.convolution.results import Results
from sparsec.schedules.cpu.convolution.sizes import declare_depth, declare_sizes
from sparsec.schedules.cpu.convolution.tiles import Tile, Tiles, Upcoming
from sparsec.schedules.cpu.convolution.winograd import input_routine, output_routine
from sparsec.schedules.cpu.encodings.encoding import Encoding
from sparsec.schedules.cpu.panels import LINE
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

_TRANSFORMED_TOGETHER = 8  # channels, which stay in the L1 cache between staging and transform


class _Band:
    """Some output channels of one group, whose tiles of input channels are multiplied in the order of storage."""

    def __init__(
        self, format: Csf, encoding: Encoding, table: Pointer, number: Expr, packed: Pointer, cpu: Cpu
    ) -> None:
        self._format, self.encoding, self.cpu = format, encoding, cpu
        width = 6 + encoding.converts  # the first row, the rows, the encoding's table and the format's four arrays
        line = table + let(number * width)
        self.row, self.rows = let(line[0]), let(line[1])
        self._table, *self._arrays = (packed + let(line[at]) for at in range(width - 5, width))
        self.scales = scratch(format.tiling.vectors * format.tiling.lanes)
        self._slices = let(ceil_div(self.rows, format.row_multiple))
        self._cursor = scratch(2, "int64")
        self._cursor[0] = self._cursor[1] = index(0)

    def multiply(
        self,
        staged: Pointer,
        sums: Pointer,
        adding: Expr,
        finishing: Index,
        step: Index,
        upcoming: Upcoming,
        results: Results,
    ) -> None:
        """The next tile of channels, times these pixels, which follow the line of zeros."""
        routine = product_routine(self._format, self.encoding, results.steps, self.cpu)
        state = staged + -self._format.tiling.vectors * self.cpu.lanes, sums, self._cursor, self._slices
        table = self._table + divide(self._cursor[1], self._slices) * self.rows * (4 * self.encoding.record)
        invoke(
            routine, *state, adding, finishing, step, *upcoming, table, self.scales, *self._arrays, *results.arguments
        )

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
def convolution_kernel(format: Csf | Winograd, encoding: Encoding, steps: Steps, cpu: Cpu) -> tirx.PrimFunc:
    """(*sizes, *depth, groups, bands, parts, apart, x, shifts, band table, packed data, constants, *operands, y).

    The layer's window is so many parts of the format's, each at its shift. The weight holds one after another.
    """
    name = f"{format.name}_{encoding.name}" if encoding.converts else format.name
    with function(f"{name}_convolution", (format, encoding, steps, cpu)) as f:
        sizes, depth = declare_sizes(f), declare_depth(f)
        groups, bands, parts, apart = f.integers("groups", "bands", "parts", "apart")
        x, shifts = f.pointer("x"), f.pointer("shifts", "int64")
        table, packed = f.pointer("table", "int64"), f.pointer("packed", "uint8")
        results = Results.declare(f, steps, sizes.outputs, depth.outputs * sizes.out_height * sizes.out_width)
        tiles, inputs = Tiles(format.staging, sizes, depth, format.spread, apart), let(divide(sizes.channels, groups))
        # Neighbouring tasks share a band, so that its weights stay in the L2 cache.
        with parallel(bands * tiles.count) as task:
            tile = tiles.tile(remainder(task, tiles.count))
            band = _Band(format.term, encoding, table, divide(task, tiles.count), packed, cpu)
            source = x + let(divide(band.row * groups, sizes.outputs) * inputs * tile.pitch)
            convolve: Any = _convolve if format.terms == 1 else _convolve_terms
            convolve(format, _Task(tile, band, source, inputs, shifts, parts), results)
    return f.built


def _convolve(format: Csf, task: _Task, results: Results) -> None:
    tile, band, tiling = task.tile, task.band, format.tiling
    lanes, encoding, line = band.cpu.lanes, band.encoding, tiling.vectors * band.cpu.lanes
    sums = scratch(band.rows * tiling.vectors * tiling.lanes)
    ready = scratch(tiling.staged_vectors(format.channels) * lanes, "int32" if encoding.converts else "float32") + line
    for at in range(-line, 0, lanes):
        ready[at] = splat(0, lanes, ready.buffer.dtype)
    staged = scratch(format.channels * tiling.channel_vectors * tiling.lanes) if encoding.converts else ready
    # Rows that share a scale are rounded otherwise in the next tile, so those that it holds too need `finish`.
    alone = tile.strips[0].overlap == 0 if encoding.converts and shares_scales(tiling) else True
    whole, placed = let(tirx.And(tile.is_whole, alone)), tile.placed(results, band.row)

    def multiply(shift: Pointer, done: Expr, count: Expr, adding: Expr, last: Expr) -> None:
        tile.stage(task.x, shift, done, count, staged)
        if encoding.converts:
            invoke(narrowing_routine(tiling, encoding, band.cpu), staged, ready, band.scales, count)
        upcoming = tile.upcoming(task.x, shift, done + count, task.inputs, format.channels)
        band.multiply(ready, sums, adding, tirx.And(whole, last), tile.step, upcoming, placed)

    task.each_tile(format.channels, 1, multiply)
    with when(tirx.Not(whole)):
        tile.finish(sums, results, band.row, band.rows)


def _convolve_terms(format: Winograd, task: _Task, results: Results) -> None:
    tile, band, lanes, term = task.tile, task.band, format.tiling.lanes, format.term.tiling
    channel, row, together = term.channel_vectors * lanes, term.vectors * lanes, _TRANSFORMED_TOGETHER
    # An odd number of cache lines apart, so that the terms do not evict one another.
    pitch, size = _odd_lines(format.channels * channel), let(_odd_lines(band.rows * row))
    inputs, sums = scratch(format.terms * pitch), scratch(format.terms * size)
    pixels = scratch(together * format.staging.channel_vectors * lanes)
    plain = replace(results, steps=Steps.of(()), operands=())

    def multiply(shift: Pointer, done: Expr, count: Expr, adding: Expr, _last: Expr) -> None:
        with loop(0, count, together) as first:
            some = let(smaller(count - first, together))
            tile.stage(task.x, shift, done + first, some, pixels)
            invoke(input_routine(format), pixels, inputs + first * channel, some, pitch)
        with loop(format.terms) as number:
            band.multiply(inputs + number * pitch, sums + number * size, adding, 0, 0, (task.x, 0, 0), plain)

    task.each_tile(format.channels, format.terms, multiply)
    outputs = scratch(together * format.tiling.vectors * lanes * tile.spread)
    with loop(0, band.rows, together) as first:
        some = let(smaller(band.rows - first, together))
        invoke(output_routine(format), sums + first * row, outputs, some, size)
        tile.finish(outputs, results, band.row + first, some)


def _odd_lines(values: Index) -> Index:
    return (ceil_div(values, 2 * LINE) * 2 + 1) * LINE
