"""Weights of 4 or 8 bits with a scale and a zero-point for each group of inputs, as MatMulNBits has them."""

import math
from dataclasses import dataclass

import numpy as np

from sparsec.formats.few_tokens.base import UNIT, Named, RowFormat, bands_of, padded_rows
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern
from sparsec.sparsity.quantised import QuantisedMatrix


@dataclass(frozen=True, kw_only=True)
class GroupedBytes(RowFormat):
    """The levels are [band][input][row]. `zeros` and the scales, which are the `values`, are [band][group][row]."""

    array_names = ("cuts", "group", "bytes", "zeros", "values")
    bits = 8

    group: int

    @property
    def name(self) -> str:
        return f"dense-int{self.bits}"

    def refusal(self, pattern: Pattern) -> None:
        return None

    def bytes(self, pattern: Pattern) -> int:
        return padded_rows(pattern) * (pattern.columns * self.bits // 8 + 5 * math.ceil(pattern.columns / self.group))

    def pack_bands(self, matrix: Matrix, cuts: np.ndarray) -> Named:
        assert isinstance(matrix, QuantisedMatrix)
        zeros = -matrix.group_extremes[0]
        stored = (matrix.levels + zeros.repeat(self.group, axis=1)[:, : matrix.shape[1]]).astype(np.uint8)
        return {
            "group": np.array([self.group]),
            self.array_names[2]: self._squeezed(_by_band(stored, cuts)),
            "zeros": _by_band(zeros.astype(np.uint8), cuts),
            "values": _by_band(matrix.scales, cuts),
        }

    def unpack_bands(self, arrays: Named, padded: np.ndarray) -> None:
        inputs, stored = padded.shape[1], self._spread(arrays[self.array_names[2]])
        groups, group_of = math.ceil(inputs / self.group), np.arange(inputs) // self.group
        for _, first, end in bands_of(arrays["cuts"]):
            zeros, scales = (arrays[n][first * groups : end * groups].reshape(groups, -1) for n in ("zeros", "values"))
            levels = stored[first * inputs : end * inputs].reshape(inputs, -1).astype(np.int16) - zeros[group_of]
            padded[first:end] = (levels * scales[group_of]).T

    def _squeezed(self, stored: np.ndarray) -> np.ndarray:
        return stored

    def _spread(self, squeezed: np.ndarray) -> np.ndarray:
        return squeezed


@dataclass(frozen=True, kw_only=True)
class GroupedNibbles(GroupedBytes):
    """Of each 32 rows, the first 16 are in the low halves of 16 bytes."""

    array_names = ("cuts", "group", "nibbles", "zeros", "values")
    bits = 4

    def _squeezed(self, stored: np.ndarray) -> np.ndarray:
        halves = stored.reshape(-1, 2, UNIT // 2)
        return (halves[:, 0] | halves[:, 1] << 4).ravel()

    def _spread(self, squeezed: np.ndarray) -> np.ndarray:
        units = squeezed.reshape(-1, UNIT // 2)
        return np.hstack([units & 15, units >> 4]).ravel()


def grouped_format(matrix: QuantisedMatrix, threads: int) -> GroupedBytes:
    """The narrowest that holds it."""
    low, high = matrix.group_extremes
    kind = GroupedNibbles if (high - low).max() < 16 else GroupedBytes
    return kind(group=matrix.group, threads=threads)


def _by_band(array: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    padded = np.pad(array, ((0, cuts[-1] - len(array)), (0, 0)))
    return np.concatenate([padded[first:end].T.ravel() for _, first, end in bands_of(cuts)])
