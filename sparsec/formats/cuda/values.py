"""Weights that stay narrower in the GPU's memory than the numbers that a kernel multiplies. It widens them on chip."""

import math
from dataclasses import dataclass

import numpy as np

from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.quantised import QuantisedMatrix

SMALLEST_GROUP = 16  # inputs; the registers of one fragment must not straddle two groups
_BITS = {"float16": 16, "bfloat16": 16, "int8": 8, "uint8": 8, "uint4": 4}


@dataclass(frozen=True)
class Codes:
    """An unsigned code means (code - zero-point) * scale, both of which belong to a row's `group` inputs."""

    type: str
    group: int = 0

    @property
    def bits(self) -> int:
        return _BITS[self.type]

    @property
    def name(self) -> str:
        return f"{self.type}g{self.group}" if self.group else self.type

    @property
    def dtype(self) -> np.dtype:
        """Of an array with a code in each element."""
        return np.dtype(np.uint16 if self.bits == 16 else np.uint8)

    def of(self, values: np.ndarray) -> np.ndarray:
        """The codes of fp32 values that the type holds exactly."""
        if self.type == "bfloat16":
            return (values.view(np.uint32) >> 16).astype(np.uint16)
        return values.astype(self.type if self.bits > 4 else np.uint8).view(self.dtype)


def quantised(weight: Matrix) -> QuantisedMatrix:
    """A plain weight must be whole numbers, whose scales the layer's epilogue applies."""
    return (
        weight if isinstance(weight, QuantisedMatrix) else QuantisedMatrix(weight.dense().astype(np.int16), np.ones(1))
    )


def grouped_codes(weight: Matrix, widest_group: int) -> Codes | None:
    """None unless 8 bits hold the weight exactly. A longer group is cut into several of at most `widest_group`."""
    if not weight.size or not (isinstance(weight, QuantisedMatrix) or _is_whole(weight)):
        return None
    weight = quantised(weight)
    low, high = weight.group_extremes
    span, group = int((high - low).max()), widest_group if weight.per_row else math.gcd(weight.group, widest_group)
    return Codes("uint4" if span < 16 else "uint8", group) if span < 256 and group >= SMALLEST_GROUP else None


def _is_whole(weight: Matrix) -> bool:
    values = weight.values
    return all(np.array_equal(part, np.clip(np.rint(part), -255, 255)) for part in (values[:8], values))
