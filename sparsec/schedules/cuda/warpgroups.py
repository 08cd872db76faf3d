"""Dense and 2:4 fp16 products with Hopper's wgmma, for sm_90a.

Only the main loop differs from `TensorCores`. Each warp's part of operand A and of the sums has the layout of
mma's, and a stage's tokens already lie in the 128-byte swizzle that wgmma reads.
"""

from dataclasses import dataclass

from tvm import tirx

from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.device import WARP, Array, call, split, unrolled
from sparsec.schedules.cuda.ring import TOKEN_WORDS, Feed
from sparsec.schedules.cuda.slices import slices_of
from sparsec.schedules.cuda.tensor_cores import TensorCores
from sparsec.schedules.tir import Expr, Index

_SUMS = 64  # per thread, of one m64n128 instruction


@dataclass(frozen=True)
class Warpgroups(TensorCores):
    family = "wgmma"
    label = "on tensor cores with wgmma"

    def __post_init__(self) -> None:
        assert self.format.half and self.tokens == 128 and self.warps[0] % 4 == 0 and self.warps[1] == 1

    @property
    def _sparse(self) -> bool:
        return self.format.metadata_words > 0

    @property
    def _steps(self) -> int:
        """Instructions for a slice and a stage."""
        return 2 if self._sparse else 4

    @property
    def _slice_registers(self) -> int:
        """Operand A of each step, and then the metadata."""
        return self._steps * 4 + self._sparse

    def multiply(self, memory: Array, feed: Feed, sums: Array, thread: Expr) -> None:
        """While one stage is multiplied, the block awaits the next and reads its weights, so the cores need not wait.

        Two sets of registers take turns. If one were copied to the other, ptxas would run each wgmma alone.
        """
        even, odd = (device.registers(self.slices * self._slice_registers, "uint32") for _ in range(2))

        def turn(stage: Index, weights: Array, following: Array | None) -> None:
            self._start(memory, feed.place_of(stage), weights, sums)
            if following:
                self._await_stage(self.depth - 3)
                feed.fetch(tir.let(stage + (self.depth - 1)))  # into the place that the last turn read
                self._read_weights(memory, feed.place_of(tirx.min(stage + 1, feed.stages - 1)), following, thread)
            call("sparsec_wgmma_wait")
            self._pin(sums)

        self._await_stage(self.depth - 2)
        self._read_weights(memory, 0, even, thread)
        with device.loop(0, feed.stages // 2) as pair:
            turn(pair * 2, even, odd)
            turn(pair * 2 + 1, odd, even)
        if feed.stages % 2:
            turn(feed.stages - 1, even, None)

    def _await_stage(self, pending: int) -> None:
        call(f"sparsec_copy_wait<{pending}>")
        call("sparsec_proxy_fence")
        device.barrier()

    def _read_weights(self, memory: Array, stage_at: Index, weights: Array, thread: Expr) -> None:
        warp, lane = split(thread, WARP)
        slices = slices_of(self.format, memory, self.ring.weights_at(stage_at, warp), self.slices, lane)
        with unrolled(self.slices) as index:
            first = index * self._slice_registers
            for half in range(2):
                for i, word in enumerate(slices.read(index, half)):
                    weights[first + half * self.format.registers + i] = word
            if self._sparse:
                weights[first + self._steps * 4] = slices.metadata(index)

    def _start(self, memory: Array, stage_at: Expr, weights: Array, sums: Array) -> None:
        self._pin(sums)
        call("sparsec_wgmma_fence")
        for step in range(self._steps):
            with unrolled(self.slices) as index:
                tokens, first = (
                    memory.address(stage_at + step * TOKEN_WORDS // self._steps),
                    index * self._slice_registers,
                )
                operands = sums.address(index * _SUMS), weights.address(first + step * 4), tokens
                if self._sparse:
                    call(f"sparsec_wgmma_sparse<{step}>", *operands, weights[first + self._steps * 4])
                else:
                    call("sparsec_wgmma_f16", *operands)
        call("sparsec_wgmma_commit")

    def _pin(self, sums: Array) -> None:
        with unrolled(self.slices * _SUMS) as i:
            call("sparsec_pin", sums.address(i))
