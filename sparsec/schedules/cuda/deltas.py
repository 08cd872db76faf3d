"""Products with rows of steps. Some lanes share a row, and a scan over them turns its steps into columns."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from sparsec.formats.cuda import Deltas
from sparsec.formats.cuda.deltas import GROUP
from sparsec.formats.cuda.dense import SLICE_ROWS
from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.access import Sink, Source
from sparsec.schedules.cuda.device import WARP, blocks_of, byte_of, real, split, unsigned, wide
from sparsec.schedules.cuda.schedule import Block, Schedule, Weights
from sparsec.schedules.cuda.tensor_cores import TensorCores
from sparsec.schedules.tir import Expr

LOADS_IN_FLIGHT = 4  # of a lane
_EXPANDING_LANES = 16
_EXPANDED_SLOT = 2


@dataclass(frozen=True)
class DeltaRows(Schedule):
    """The block first copies its token to shared memory."""

    layers = ("linear",)
    family = "steps"
    label = "a token at a time, over the non-zeros alone"
    format: Deltas
    rows: int
    lanes: int  # per row

    @property
    def block(self) -> Block:
        return Block(self.rows, 1, self.rows * self.lanes // WARP, self.lanes * GROUP * LOADS_IN_FLIGHT)

    def emit(self, source: Source, weights: Weights, sink: Sink) -> None:
        threads = self.rows * self.lanes
        with sink.launch(1, blocks_of(sink.outputs, self.rows), threads) as (token, band, thread):
            inputs, total = device.dynamic_shared(source.inputs + GROUP).viewed("float32"), device.zeros(1)
            with device.loop(thread, source.inputs + GROUP, threads) as column:
                inputs[column] = source.read(token, column)
            device.barrier()

            def add(column: Expr, value: Expr) -> None:
                total[0] += value * inputs[column]

            row = tir.let(band * self.rows + split(thread, self.lanes)[0])
            _walk(weights, row, sink.outputs, thread, self.lanes, add)
            result = device.across_lanes(total[0], self.lanes)
            with tir.when(tirx.all(row < sink.outputs, (thread & (self.lanes - 1)) == 0)):
                sink.write(token, row, [result])


@dataclass(frozen=True)
class Expanded(Schedule):
    """For many tokens, one launch writes the weight out as dense fragments, in scratch memory that all layers share."""

    layers = ("linear",)
    family = "expanded"
    label = "expanded first, then on tensor cores"
    format: Deltas
    product: TensorCores

    @property
    def block(self) -> Block:
        return self.product.block

    def emit(self, source: Source, weights: Weights, sink: Sink) -> None:
        dense, threads = self.product.format, SLICE_ROWS * _EXPANDING_LANES
        slices, words = (
            blocks_of(sink.outputs, SLICE_ROWS),
            blocks_of(source.inputs, dense.stage_inputs) * dense.stage_words,
        )
        fragments = device.scratch(_EXPANDED_SLOT, slices * words, "uint32", exchanged=True)
        with device.launch(slices, threads) as (index, thread):
            first, row = tir.let(wide(index) * words), split(thread, _EXPANDING_LANES)[0]
            with device.loop(thread * 4, words, threads * 4) as at:
                fragments.store(first + at, [unsigned(0)] * 4)
            device.barrier()
            values, in_word = fragments.viewed(device.stored(dense.dtype)), 4 // dense.dtype.itemsize

            def place(column: Expr, value: Expr) -> None:
                """As `formats.cuda.dense.fragments` does."""
                word, part = split(column, in_word)
                lane, register = (row & 7) * 4 + (word & 3), (row >> 3) + (word >> 2 & 1) * 2
                with tir.when(tirx.Not(tirx.EQ(value, real(0)))):
                    values.store_floats((first + ((word >> 3) * WARP + lane) * 4 + register) * in_word + part, [value])

            _walk(weights, tir.let(index * SLICE_ROWS + row), sink.outputs, thread, _EXPANDING_LANES, place)
        self.product.emit(source, Weights(dense, {"values": fragments}, weights.extent), sink)


def _walk(weights: Weights, row: Expr, rows: int, thread: Expr, lanes: int, use: Callable[[Expr, Expr], None]) -> None:
    """Give `use` the column and value of each of this lane's entries. A warp's rows keep step, for the shuffles."""
    start, end = (tir.let(weights["starts"][tirx.min(row + at, rows)]) for at in range(2))
    lane, column = tir.let(thread & (lanes - 1)), device.holding([tirx.const(0, "int32")])
    with device.loop(0, device.across_lanes(end - start, WARP, tirx.max), lanes * LOADS_IN_FLIGHT) as done:
        groups = [tir.let(start + done + turn * lanes + lane) for turn in range(LOADS_IN_FLIGHT)]
        places = [tir.let(tirx.max(tirx.min(group, end - 1), 0)) for group in groups]
        loaded = [(tir.let(weights["steps"][at]), weights.floats(wide(at) * GROUP, GROUP)) for at in places]
        for group, (steps, values) in zip(groups, loaded, strict=True):
            # A byte for each pair of steps, and then a multiplication gives their running sums.
            seconds = tir.let(steps >> 4 & unsigned(0x0F0F0F0F))
            odd = tir.let(((steps & unsigned(0x0F0F0F0F)) + seconds) * unsigned(0x01010101))
            sums, length = (tir.let(odd - seconds), odd), tir.let(byte_of(odd, 3) + GROUP)
            after = tir.let(column[0] + device.scan_lanes(length, lane, lanes))
            with tir.when(group < end):
                for i, value in enumerate(values):
                    use(after - length + byte_of(sums[i % 2], i // 2) + i, value)
            column[0] = device.shuffle(after, thread & (WARP - 1) | (lanes - 1))
