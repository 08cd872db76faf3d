"""Dense and CSR products with few tokens, where reading the weights is all the cost.

A warp, or a group of its lanes, reads a row with vector loads and adds up its parts by shuffles.
"""

from dataclasses import dataclass

from tvm import tirx

from sparsec.formats.cuda import Csr, DenseRows
from sparsec.formats.cuda.csr import GROUP
from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.access import Sink, Source
from sparsec.schedules.cuda.device import WARP, Array, blocks_of, split, unrolled, wide
from sparsec.schedules.cuda.schedule import Block, Schedule, Weights
from sparsec.schedules.tir import Expr

THREADS = 128
_LOADS_IN_FLIGHT = 4  # of a lane, with one token


@dataclass(frozen=True)
class WarpRows(Schedule):
    layers = ("linear",)
    family = "rows"
    label = "warps along the rows"
    format: Csr | DenseRows
    lanes: int  # per row
    tokens: int  # that share one reading of the weights

    @property
    def block(self) -> Block:
        return Block(THREADS // self.lanes, self.tokens, THREADS // WARP, self.lanes * 8)

    def emit(self, source: Source, weights: Weights, sink: Sink) -> None:
        rows = THREADS // self.lanes
        with sink.launch(self.tokens, blocks_of(sink.outputs, rows), THREADS) as (panel, band, thread):
            member, lane = split(thread, self.lanes)
            row, first_token = tir.let(band * rows + member), tir.let(panel * self.tokens)
            sums = device.zeros(self.tokens)
            with tir.when(row < sink.outputs):
                add = self._add_dense if self.format.is_dense else self._add_sparse
                add(source, weights, sums, row, lane, first_token)
            mine = device.zeros(1)
            with unrolled(self.tokens) as token:
                mine[0] = tirx.Select(lane == token, device.across_lanes(sums[token], self.lanes), mine[0])
            with tir.when(tirx.all(row < sink.outputs, lane < self.tokens, first_token + lane < sink.tokens)):
                sink.write(first_token + lane, row, [mine[0]])

    def _add_sparse(self, source: Source, weights: Weights, sums: Array, row: Expr, lane: Expr, first: Expr) -> None:
        start, end = tir.let(weights["starts"][row] + lane), tir.let(weights["starts"][row + 1])
        ahead = _LOADS_IN_FLIGHT // self.tokens
        with device.loop(start, end, self.lanes * ahead) as turn:
            # All loads come before the first use, since a row is short and each wait on memory counts.
            groups = [tir.let(turn + step * self.lanes) for step in range(ahead)]
            places = [tir.let(wide(tirx.min(group, end - 1)) * GROUP) for group in groups]
            loaded = [(weights["columns"].load(at, GROUP), weights.floats(at, GROUP)) for at in places]
            for group, (columns, values) in zip(groups, loaded, strict=True):
                with unrolled(self.tokens) as token:
                    part = sum(
                        value * source.read(first + token, column.astype("int32"))
                        for column, value in zip(columns, values, strict=True)
                    )
                    sums[token] += tirx.Select(group < end, part, device.real(0))

    def _add_dense(self, source: Source, weights: Weights, sums: Array, row: Expr, lane: Expr, first: Expr) -> None:
        width, stride = self.format.stride(1), self.format.stride(source.inputs)
        with device.loop(lane * width, stride, self.lanes * width) as column:
            values = weights.floats(wide(row) * stride + column, width)
            with unrolled(self.tokens) as token, tir.when(first + token < source.tokens):
                if source.window is None and stride == source.inputs:
                    inputs = source.array.floats(wide(first + token) * stride + column, width)
                else:
                    inputs = [source.read(first + token, column + i) for i in range(width)]
                for value, activation in zip(values, inputs, strict=True):
                    sums[token] += value * activation
