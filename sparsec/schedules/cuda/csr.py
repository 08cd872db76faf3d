"""CSR by many tokens, in the manner of Sputnik (Gale et al., SC 2020).

The input is first turned into panels, so that a non-zero meets one 128-byte line of tokens. A subwarp of eight lanes
takes a segment of a row. It stages 32 columns and values at a time in shared memory, and each lane multiplies them
by its 16 bytes of the line. The segments of a split row are added up in a fixed order, without atomics.
"""

from dataclasses import dataclass

from tvm import tirx

from sparsec.formats.cuda import Csr
from sparsec.formats.cuda.csr import GROUP, SEGMENTS
from sparsec.schedules import tir
from sparsec.schedules.cuda import device, gather
from sparsec.schedules.cuda.access import Sink, Source
from sparsec.schedules.cuda.device import WARP, Array, split, unrolled, wide
from sparsec.schedules.cuda.schedule import Block, Schedule, Weights
from sparsec.schedules.tir import Expr

_LANES = 8
_THREADS = SEGMENTS * _LANES
_STAGED = (_LANES + 1) * GROUP  # per subwarp; the spare group keeps the banks apart


@dataclass(frozen=True)
class Subwarps(Schedule):
    family = "subwarps"
    label = "a subwarp for each row"
    format: Csr

    @property
    def tokens(self) -> int:
        return 128 // self.format.dtype.itemsize

    @property
    def block(self) -> Block:
        return Block(SEGMENTS, self.tokens, _THREADS // WARP, 8)

    def emit(self, source: Source, weights: Weights, sink: Sink) -> None:
        panels = gather.as_panels(source, self.format.dtype, self.tokens)
        width = self.tokens // _LANES
        with sink.launch(self.tokens, weights.extent, _THREADS) as (panel, band, thread):
            totals = device.shared(SEGMENTS * (self.tokens + 1))
            lane = tir.let(thread & (_LANES - 1))
            first, groups, place, _ = weights["segments"].load((band * SEGMENTS + (thread >> 3)) * 4, 4)
            line = tir.let(wide(panel) * ((source.inputs + 1) * self.tokens) + lane * width)
            sums = self._multiply(weights, panels, line, first, groups, thread)
            with unrolled(width) as i:
                totals[place * (self.tokens + 1) + lane * width + i] = sums[i]
            device.barrier()
            first_row, end_row = weights["bands"].load(band * 2, 2)

            def read(token: Expr, row: Expr) -> list[Expr]:
                if not self.format.split:
                    return [totals[row * (self.tokens + 1) + token]]
                start, count = (part.astype("int32") for part in weights["places"].load((first_row + row) * 2, 2))
                total = device.zeros(1)
                with device.loop(0, count) as piece:
                    total[0] += totals[(start + piece) * (self.tokens + 1) + token]
                return [total[0]]

            sink.drain(thread, _THREADS, (panel * self.tokens, first_row), (self.tokens, SEGMENTS), read, end=end_row)

    def _multiply(self, weights: Weights, panels: Array, line: Expr, first: Expr, groups: Expr, thread: Expr) -> Array:
        offsets, values = device.shared(SEGMENTS * _STAGED, "int32"), device.shared(SEGMENTS * _STAGED)
        subwarp, lane = split(thread, _LANES)
        width = self.tokens // _LANES
        sums = device.zeros(width)
        # The warp's first segment is its longest, and all four keep step for the sake of the warp barriers.
        with device.loop(0, device.shuffle(groups, 0), _LANES) as done:
            with tir.when(done + lane < groups):
                at, to = tir.let(wide(first + done + lane) * GROUP), tir.let(subwarp * _STAGED + lane * GROUP)
                offsets.store(
                    to, [column.astype("int32") * self.tokens for column in weights["columns"].load(at, GROUP)]
                )
                values.store(to, weights.floats(at, GROUP))
            device.warp_barrier()
            with device.loop(0, tirx.min(groups - done, _LANES)) as group:
                at = tir.let(subwarp * _STAGED + group * GROUP)
                lines = [panels.floats(line + offset, width) for offset in offsets.load(at, GROUP)]
                for value, inputs in zip(values.load(at, GROUP), lines, strict=True):
                    for i in range(width):
                        sums[i] += value * inputs[i]
            device.warp_barrier()
        return sums
