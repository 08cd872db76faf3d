"""The tensor cores' formats with few tokens, where reading and expanding the weights is all the cost.

A layer then has too few tiles to fill the GPU, so a block's warps share out the length of its rows as well.
"""

from dataclasses import dataclass

from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.device import Array, as_float, unrolled
from sparsec.schedules.cuda.ring import Feed
from sparsec.schedules.cuda.slices import Slices
from sparsec.schedules.cuda.tensor_cores import TensorCores
from sparsec.schedules.tir import Expr, Index


@dataclass(frozen=True)
class FewTokens(TensorCores):
    family = "split"
    label = "on tensor cores, with rows split among warps"
    splits: int

    @property
    def rings(self) -> int:
        return self.splits


@dataclass(frozen=True)
class OneToken(FewTokens):
    """In fp16 the token fills every column of operand B. In fp32, plain multiplications cost less than making TF32."""

    family = "token"
    label = "a token at a time, with rows split among warps"

    def multiply(self, memory: Array, feed: Feed, sums: Array, thread: Expr) -> None:
        super().multiply(memory, feed, sums, thread)
        if not self.format.half:
            with unrolled(2 * self.slices) as row:
                sums[2 * row] = device.across_lanes(sums[2 * row] + sums[2 * row + 1], 4)

    def read_tokens(self, memory: Array, first_token: Expr, half: Index, lane: Expr) -> Array:
        return device.holding([memory[first_token + half * 16 + i * 4 + (lane & 3)] for i in range(4)])

    def multiply_half(self, slices: Slices, half: Index, b: Array, sums: Array) -> None:
        if self.format.half:
            super().multiply_half(slices, half, b, sums)
            return
        with unrolled(self.slices) as index:
            for i, weight in enumerate(slices.read(index, half)):
                sums[index * 4 + i % 2 * 2 + i // 2 % 2] += as_float(weight) * as_float(b[i // 2])
