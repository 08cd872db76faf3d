"""Attention on the tensor cores in fp16. The scores, the softmax and the sums are fp32."""

from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.attention.tiles import WARP_QUERIES, Block
from sparsec.schedules.cuda.device import HALF, Array, call, split, unrolled
from sparsec.schedules.tir import Expr


class HalfBlock(Block):
    """ldmatrix reads 16 by 16 values at a time. Two octets of weights are operand A just as they lie."""

    dtype, keys, step, pad = HALF, 64, 16, 8

    def scores(self) -> Array:
        scores, pitch = device.zeros(self.keys // 2), self.depth + self.pad
        (upper, rest), row = split(self.lane >> 3, 2), self.lane & 7
        query = tir.let((self.warp * WARP_QUERIES + rest * 8 + row) * pitch + upper * 8)
        key = tir.let(self.keys_at + (upper * 8 + row) * pitch + rest * 8)
        with unrolled(self.depth // 16) as step:
            a = self._load("sparsec_load_matrices", query + step * 16)
            with unrolled(self.keys // 16) as pair:
                _multiply(scores, pair, a, self._load("sparsec_load_matrices", key + pair * 16 * pitch + step * 16))
        return scores

    def add_values(self, weights: Array) -> None:
        pitch, (upper, key) = self.width + self.pad, split(self.lane, 16)
        value = tir.let(self.values_at + key * pitch + upper * 8)
        with unrolled(self.keys // 16) as step:
            a = device.holding(
                [device.as_halves(weights[step * 8 + i], weights[step * 8 + i + 1]) for i in (0, 2, 4, 6)]
            )
            with unrolled(self.width // 16) as pair:
                _multiply(
                    self.sums, pair, a, self._load("sparsec_load_transposed", value + step * 16 * pitch + pair * 16)
                )

    def _load(self, instruction: str, row: Expr) -> Array:
        matrices = device.registers(4, "uint32")
        call(instruction, matrices.address(), self.memory.address(row))
        return matrices


def _multiply(sums: Array, pair: Expr, a: Array, b: Array) -> None:
    with unrolled(2) as octet:
        call("sparsec_mma_f16", sums.address((pair * 2 + octet) * 4), a.address(), b.address(octet * 2))
