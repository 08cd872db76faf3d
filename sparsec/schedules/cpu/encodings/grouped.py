"""Weights of 4 or 8 bits with a scale and a zero-point for each group of inputs, as MatMulNBits has them.

On few tokens, kernels round each span of a token's inputs to signed bytes, and multiply integers. One byte for each
input is what MatMulNBits' accuracy_level 4 allows. Three bytes, as digits of falling weight, are as exact as fp32.
On token panels, the levels are widened, and each tile's sums are scaled.
"""

import math
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from sparsec.formats.few_tokens.grouped import LONGEST_SPAN, SHORTEST_SPAN
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.encoding import Segment
from sparsec.schedules.cpu.encodings.widened import Widened
from sparsec.schedules.tir import Expr, splat
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.quantised import QuantisedMatrix


@dataclass(frozen=True, kw_only=True)
class GroupedLevels(Widened):
    """A weight is (stored - zero-point) * scale. The formats of panels hold that difference, in `type`."""

    inputs: int
    level_bits: int
    group: int  # inputs that share a scale. It is padded to whole spans
    span: int
    zero_point: int | None  # None if each group has its own
    scales: Widened  # the narrowest type that holds them exactly
    digits: int  # bytes of each input

    tabled = scales_tiles = reads_levels = True
    in_place = False
    record = 1

    @staticmethod
    def of(matrix: QuantisedMatrix, digits: int) -> "GroupedLevels":
        low, high = matrix.group_extremes
        bits = 4 if (high - low).max() < 16 else 8
        middle, kinds = 1 << bits - 1, map(Widened, ("bfloat16", "float16", "float32"))
        return GroupedLevels(
            "int8" if low.min() >= -128 and high.max() < 128 else "float16",
            inputs=matrix.shape[1],
            level_bits=bits,
            group=matrix.group,
            span=min(max(1 << (matrix.group - 1).bit_length(), SHORTEST_SPAN), LONGEST_SPAN),
            zero_point=middle if low.min() >= -middle and high.max() < middle else None,
            scales=next(kind for kind in kinds if kind.holds(matrix.scales)),
            digits=digits,
        )

    @property
    def name(self) -> str:
        return f"int{self.level_bits}"

    @property
    def tile(self) -> int:
        return math.gcd(self.group, LONGEST_SPAN)

    @property
    def spans_of_group(self) -> int:
        return -(-self.group // self.span)

    @property
    def spans(self) -> int:
        return -(-self.inputs // self.group) * self.spans_of_group

    @property
    def run(self) -> int:
        """Words of a dense row whose nibbles' products with digits add up within 16 bits."""
        return min(self.span, 32) * self.level_bits // 32

    def levels(self, matrix: QuantisedMatrix, rows: int) -> np.ndarray:
        """Less their zero-points, as [row][span][input], padded with zeros."""
        groups = matrix.scales.shape[1]
        levels = np.pad(matrix.levels, ((0, rows - matrix.shape[0]), (0, groups * self.group - matrix.shape[1])))
        padding = self.spans_of_group * self.span - self.group
        return np.pad(levels.reshape(rows, groups, -1), ((0, 0), (0, 0), (0, padding))).reshape(rows, -1, self.span)

    def by_span(self, by_group: np.ndarray, rows: int) -> np.ndarray:
        return np.pad(by_group, ((0, rows - len(by_group)), (0, 0))).repeat(self.spans_of_group, axis=1)

    def encode(self, weight: Matrix, tile: int) -> tuple[Matrix, np.ndarray]:
        assert isinstance(weight, QuantisedMatrix)
        scales = weight.scales[:, np.arange(0, weight.shape[1], tile) // self.group]
        return Matrix(weight.levels), scales.T.ravel().view(np.int32)

    def decode(self, stored: np.ndarray, table: np.ndarray, tile: int) -> np.ndarray:
        return stored * table.view(np.float32).reshape(-1, len(stored)).T.repeat(tile, axis=1)[:, : stored.shape[1]]

    def widened(self, sums: Expr, segment: Segment, cpu: Cpu) -> Expr:
        return sums * splat(tirx.reinterpret("float32", segment.record[0]), cpu.lanes)
