"""Compressed sparse rows."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from sparsec.formats.format import Arrays, Format
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern


@dataclass(frozen=True)
class Csr(Format):
    """Where each row starts, then the column and the value of each non-zero."""

    family = "csr"
    index: str = "uint16"

    def refusal(self, pattern: Pattern) -> str | None:
        if pattern.columns - 1 > np.iinfo(self.index).max:
            return f"{self.index} indices cannot number {pattern.columns} inputs"
        return None

    def bytes(self, pattern: Pattern) -> int:
        return 4 * (pattern.rows + 1) + (4 + np.dtype(self.index).itemsize) * pattern.nonzeros

    def pack(self, matrix: Matrix) -> Arrays:
        csr = matrix.csr
        return csr.indptr.astype(np.int32), csr.indices.astype(self.index), csr.data

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        starts, columns, values = arrays
        return scipy.sparse.csr_array((values, columns.astype(np.int32), starts), shape=shape).toarray()
