"""Sliced ELL that serves both one token and many, so that a layer whose batch varies is stored once."""

import math
from dataclasses import dataclass

import numpy as np

from sparsec.formats.format import Arrays
from sparsec.formats.sliced import Sliced
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

_USUAL_BAND = 512


@dataclass(frozen=True, kw_only=True)
class Interleaved(Sliced):
    """A slice is as tall as a vector, so one token can take its lanes from the rows. Repeated members hold zeros."""

    family = "sell"
    height: int = 8

    def blocks(self, pattern: Pattern) -> float:
        """With the padding, which sorting limits to half a slice of the longest row in each band."""
        return pattern.nonzeros + pattern.longest_row * (self.height - 1) / 2 * math.ceil(pattern.rows / _USUAL_BAND)

    def pack(self, matrix: Matrix) -> Arrays:
        _, rows, lengths, _, values = arrays = super().pack(matrix)
        repeated = np.diff(rows.reshape(-1, self.height).astype(np.int64), axis=1, prepend=-1) == 0
        values[np.repeat(repeated, lengths, axis=0).ravel()] = 0
        return arrays
