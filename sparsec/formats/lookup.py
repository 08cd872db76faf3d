"""Formats for a layer whose input is a sparse matrix: each of its entries looks up the weights of one input."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from sparsec.formats.format import Arrays, Format
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern


class Lookup(Format):
    """It holds the whole layer, input by input."""


@dataclass(frozen=True)
class DenseLookup(Lookup):
    """[input][output]."""

    family = "dense"

    def values(self, pattern: Pattern) -> float:
        return pattern.rows * pattern.columns

    def bytes(self, pattern: Pattern) -> int:
        return 4 * pattern.rows * pattern.columns

    def pack(self, matrix: Matrix) -> Arrays:
        return (matrix.dense().T.ravel(),)

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        return arrays[0].reshape(shape[::-1]).T


@dataclass(frozen=True)
class CscLookup(Lookup):
    """Where each input starts, then the output and the value of each non-zero."""

    family = "csc"
    index: str = "uint16"

    def refusal(self, pattern: Pattern) -> str | None:
        if pattern.rows - 1 > np.iinfo(self.index).max:
            return f"{self.index} indices cannot number {pattern.rows} outputs"
        return "it has over 2**31 non-zeros" if pattern.nonzeros >= 2**31 else None

    def bytes(self, pattern: Pattern) -> int:
        return 4 * (pattern.columns + 1) + (4 + np.dtype(self.index).itemsize) * pattern.nonzeros

    def pack(self, matrix: Matrix) -> Arrays:
        csc = matrix.csr.tocsc()
        return csc.indptr.astype(np.int32), csc.indices.astype(self.index), csc.data

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        starts, rows, values = arrays
        return scipy.sparse.csc_array((values, rows.astype(np.int32), starts), shape=shape).toarray()
