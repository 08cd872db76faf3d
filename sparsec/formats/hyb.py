"""HYB: ELL for as many entries as most rows have, and a tail for the rest of the longer rows."""

import math
from dataclasses import dataclass

import numpy as np

from sparsec.formats.ell import Ell
from sparsec.formats.format import Arrays, Format
from sparsec.formats.sliced import Sell
from sparsec.formats.tiled import ranks
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

_FILLED = 0.6  # of the rows must have an entry for a step of the ELL part


@dataclass(frozen=True, kw_only=True)
class Hyb(Format):
    """The index arrays of `Ell`, those of the tail in sliced ELL, and then the values of both."""

    family = "hyb"
    height: int = 1
    tile: int = 96

    @property
    def head(self) -> Ell:
        return Ell(height=self.height, tile=self.tile)

    @property
    def tail(self) -> Sell:
        return Sell(height=self.height, tile=self.tile)

    def refusal(self, pattern: Pattern) -> str | None:
        return self.tail.refusal(pattern)

    def deviation(self, pattern: Pattern) -> float:
        """Of a row's length within a tile, over the mean."""
        if not pattern.nonzeros or pattern.n_of_m:
            return 0.0
        chance = pattern.sparsity * self.head.passes(pattern) / pattern.nonzeros
        return min(math.sqrt(chance + pattern.row_spread**2), 1.0)

    def tail_segments(self, pattern: Pattern) -> float:
        return _FILLED * self.tail.segments(pattern) if self.deviation(pattern) else 0.0

    def values(self, pattern: Pattern) -> float:
        return pattern.nonzeros * (1 + self.deviation(pattern) / 4)

    def bytes(self, pattern: Pattern) -> int:
        index = np.dtype(self.head.index).itemsize
        return round(self.values(pattern) * (4 + index) + self.tail_segments(pattern) * (2 + index))

    def pack(self, matrix: Matrix) -> Arrays:
        counts = self.head.cut(matrix).counts
        widths = np.quantile(counts, 1 - _FILLED, axis=0, method="lower")
        in_head = ranks(counts.ravel()) < widths[matrix.csr.indices // self.tile]
        parts = []
        for format, kept in ((self.head, in_head), (self.tail, ~in_head)):
            part = matrix.csr.copy()
            part.data[~kept] = 0
            parts.append(format.pack(Matrix(part)))
        head, tail = parts
        return *head[:-1], *tail[:-1], np.concatenate([head[-1], tail[-1]])

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        tiles, columns, *tail, values = arrays
        head = self.head.unpack((tiles, columns, values[: len(columns)]), shape)
        return head + self.tail.unpack((*tail, values[len(columns) :]), shape)
