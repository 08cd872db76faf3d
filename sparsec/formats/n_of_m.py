"""N:M, such as 2:4: every group of m inputs of a row has at most n non-zeros."""

import math
from dataclasses import dataclass

import numpy as np

from sparsec.formats.format import Arrays, Format
from sparsec.formats.tiled import ranks
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

POSITION_BITS = 4


@dataclass(frozen=True, kw_only=True)
class NOfM(Format):
    """For each tile, `height` rows at a time, group and row: one word of n positions in the group, and n values.

    A group with fewer is padded with zeros at its own first position. The last row fills up the last `height`.
    """

    family = "nm"
    n: int
    m: int
    height: int = 1
    tile: int = 96  # a multiple of m

    @property
    def name(self) -> str:
        return f"nm{self.n}:{self.m}"

    @property
    def spellings(self) -> set[str]:
        return {*super().spellings, f"{self.n}:{self.m}"}

    @property
    def word(self) -> np.dtype:
        return np.min_scalar_type((1 << POSITION_BITS * self.n) - 1)

    def refusal(self, pattern: Pattern) -> str | None:
        if pattern.fullest_group[self.m] > self.n:
            return f"its zeros do not follow the pattern {self.n}:{self.m}"
        return None

    def values(self, pattern: Pattern) -> float:
        return pattern.rows * math.ceil(pattern.columns / self.m) * self.n

    def bytes(self, pattern: Pattern) -> int:
        return round(self.values(pattern) * (4 + self.word.itemsize / self.n))

    def pack(self, matrix: Matrix) -> Arrays:
        csr, (rows, columns) = matrix.csr, matrix.shape
        groups = math.ceil(columns / self.m)
        group_of = np.repeat(np.arange(rows) * groups, np.diff(csr.indptr)) + csr.indices // self.m
        slot = ranks(np.bincount(group_of))
        positions, values = np.zeros((rows * groups, self.n), self.word), np.zeros((rows * groups, self.n), np.float32)
        positions[group_of[slot == 0]] = csr.indices[slot == 0, None] % self.m
        positions[group_of, slot], values[group_of, slot] = csr.indices % self.m, csr.data
        order = self._order(matrix.shape)
        return np.bitwise_or.reduce(positions << self._shifts(), axis=1)[order], values[order].ravel()

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        stored, first = np.unique(self._order(shape), return_index=True)
        rows, groups = np.divmod(stored, math.ceil(shape[1] / self.m))
        positions = (arrays[0][first, None] >> self._shifts() & (1 << POSITION_BITS) - 1).astype(np.int64)
        weight = np.zeros(shape, np.float32)
        np.add.at(weight, (rows[:, None], groups[:, None] * self.m + positions), arrays[1].reshape(-1, self.n)[first])
        return weight

    def _shifts(self) -> np.ndarray:
        return (np.arange(self.n) * POSITION_BITS).astype(self.word)

    def _order(self, shape: tuple[int, int]) -> np.ndarray:
        """The row-major numbers of the groups, as they are stored."""
        rows, groups, step = shape[0], math.ceil(shape[1] / self.m), self.tile // self.m
        members = np.minimum(np.arange(rows + -rows % self.height), rows - 1).reshape(-1, 1, self.height)
        numbers = members * groups + np.arange(groups)[:, None]
        return np.concatenate([numbers[:, start : start + step].ravel() for start in range(0, groups, step)])
