"""Formats for a layer whose input is a sparse matrix: each of its entries looks up the weights of one input."""

from dataclasses import dataclass, replace

import numpy as np

from sparsec.formats.format import Arrays, Format
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern


@dataclass(frozen=True)
class Lookup(Format):
    """The whole layer, input by input: a format of the transposed weight."""

    transposed: Format

    @property
    def family(self) -> str:
        return "dense" if self.transposed.is_dense else "csc"

    def refusal(self, pattern: Pattern) -> str | None:
        if not self.is_dense and pattern.nonzeros >= 2**31:
            return "it has over 2**31 non-zeros"
        return self.transposed.refusal(_swapped(pattern)) and f"its indices cannot number {pattern.rows} outputs"

    def bytes(self, pattern: Pattern) -> int:
        return self.transposed.bytes(_swapped(pattern))

    def pack(self, matrix: Matrix) -> Arrays:
        return self.transposed.pack(Matrix(matrix.dense().T if self.is_dense else matrix.csr.T))

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        return self.transposed.unpack(arrays, (shape[1], shape[0])).T


def _swapped(pattern: Pattern) -> Pattern:
    return replace(pattern, rows=pattern.columns, columns=pattern.rows)
