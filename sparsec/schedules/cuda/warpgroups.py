"""Dense and 2:4 fp16 products with Hopper's wgmma, for sm_90a.

Only the multiplication differs from `TensorCores`. Each warp's part of operand A and of the sums has the layout of
mma's, and a stage's tokens already lie in the 128-byte swizzle that wgmma reads.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sparsec.formats.gpu import TwoOfFour
from sparsec.formats.gpu.two_of_four import VALUE_WORDS
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.device import WARP, Array, call, split, unrolled
from sparsec.schedules.cuda.tensor_cores import STEP_WORDS, TOKEN_WORDS, TensorCores, load_fragment
from sparsec.schedules.tir import Expr

_SUMS = 64  # per thread, of one m64n128 instruction


@dataclass(frozen=True)
class Warpgroups(TensorCores):
    family = "wgmma"
    label = "on tensor cores with wgmma"

    def __post_init__(self) -> None:
        assert self.format.half and self.tokens == 128 and self.warps[0] % 4 == 0 and self.warps[1] == 1

    def publish(self) -> None:
        call("sparsec_proxy_fence")
        device.barrier()

    @contextmanager
    def multiplying(self, memory: Array, stage_at: Expr, sums: Array, thread: Expr) -> Iterator[None]:
        warp, lane = split(thread, WARP)
        sparse = isinstance(self.format, TwoOfFour)
        steps = 2 if sparse else 4
        a, metadata = device.registers(self.slices * steps * 4, "uint32"), device.registers(self.slices, "uint32")
        with unrolled(self.slices) as index:
            start = self.weight_words(stage_at, warp, index)
            with unrolled(steps) as step:
                load_fragment(memory, start + step * STEP_WORDS + lane * 4, a, (index * steps + step) * 4)
            if sparse:
                metadata[index] = memory[start + VALUE_WORDS + lane]
        self._pin(sums)
        call("sparsec_wgmma_fence")
        for step in range(steps):
            with unrolled(self.slices) as index:
                tokens = memory.address(stage_at + step * TOKEN_WORDS // steps)
                operands = sums.address(index * _SUMS), a.address((index * steps + step) * 4), tokens
                if sparse:
                    call(f"sparsec_wgmma_sparse<{step}>", *operands, metadata[index])
                else:
                    call("sparsec_wgmma_f16", *operands)
        call("sparsec_wgmma_commit")
        yield
        call("sparsec_wgmma_wait")
        self._pin(sums)

    def _pin(self, sums: Array) -> None:
        with unrolled(self.slices * _SUMS) as i:
            call("sparsec_pin", sums.address(i))
