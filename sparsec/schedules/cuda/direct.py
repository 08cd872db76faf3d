"""A convolution with a thread for each output value. It serves grouped ones, whose rows are short."""

from dataclasses import dataclass

from tvm import tirx

from sparsec.formats.cuda import Csr, DenseRows
from sparsec.formats.cuda.csr import GROUP
from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.access import Sink, Source
from sparsec.schedules.cuda.device import WARP, wide
from sparsec.schedules.cuda.schedule import Block, Schedule, Weights

THREADS = 128


@dataclass(frozen=True)
class Direct(Schedule):
    layers = ("convolution", "grouped")
    family = "direct"
    label = "a thread for each result"
    format: Csr | DenseRows

    @property
    def block(self) -> Block:
        return Block(1, THREADS, THREADS // WARP, 2)

    def emit(self, source: Source, weights: Weights, sink: Sink) -> None:
        groups = source.window.groups if source.window else 1
        with sink.launch(THREADS, sink.outputs, THREADS) as (panel, row, thread):
            token, group = tir.let(panel * THREADS + thread), tir.let(tirx.truncdiv(row, sink.outputs // groups))
            total = device.zeros(1)
            with tir.when(token < source.tokens):
                if not self.format.is_dense:
                    start, end = (tir.let(weights["starts"][row + i] * GROUP) for i in range(2))
                    with device.loop(start, end) as at:
                        column = tir.let(weights["columns"][at].astype("int32"))
                        total[0] += weights.floats(at)[0] * source.read(token, column, group)
                else:
                    start = tir.let(wide(row) * self.format.stride(source.inputs))
                    with device.loop(0, source.inputs) as column:
                        total[0] += weights.floats(start + column)[0] * source.read(token, column, group)
                sink.write(token, row, [total[0]])
