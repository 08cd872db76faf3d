"""Dense filters three rows tall, transformed so that two rows of output take four products instead of six.

This is Winograd's F(2, 3) down the image only. Its coefficients are 1 and 1/2, so it rounds like the plain sum.
"""

from dataclasses import dataclass, replace

import numpy as np

from sparsec.formats.convolution.csf import Csf
from sparsec.formats.convolution.tiling import Tiling, Window
from sparsec.formats.format import Arrays, Format
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

TERMS = 4
_FILTER_TERMS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)


@dataclass(frozen=True)
class Winograd(Format):
    """Each tile of channels is stored as four tiles of `term`, a dense convolution whose window is one row tall."""

    tiling: Tiling  # tall, with an even number of vectors
    channels: int
    block: int

    @staticmethod
    def suits(window: Window) -> bool:
        return (window.size[0], window.strides[0], window.dilations[0]) == (3, 1, 1)

    @property
    def name(self) -> str:
        return "dense"

    @property
    def row_multiple(self) -> int:
        return self.block

    @property
    def term(self) -> Csf:
        window = replace(self.tiling.window, size=(1, self.tiling.window.size[1]))
        tiling = replace(self.tiling, window=window, vectors=self.tiling.vectors // 2)
        return Csf(tiling, self.channels, self.block, family="dense")

    def term_pattern(self, pattern: Pattern) -> Pattern:
        return replace(pattern, columns=pattern.columns // 3, empty_columns=pattern.empty_columns // 3)

    def refusal(self, pattern: Pattern) -> str | None:
        return self.term.refusal(pattern)

    def bytes(self, pattern: Pattern) -> int:
        return TERMS * self.term.bytes(self.term_pattern(pattern))

    def pack(self, matrix: Matrix) -> Arrays:
        rows, width = matrix.shape[0], self.tiling.window.size[1]
        filters = matrix.dense().reshape(rows, -1, 3, width)
        filters = np.pad(filters, ((0, 0), (0, -filters.shape[1] % self.channels), (0, 0), (0, 0)))
        tiles = filters.reshape(rows, -1, self.channels, 3, width)
        terms = np.tensordot(_FILTER_TERMS, tiles, (1, 3))
        return self.term.pack(Matrix(np.moveaxis(terms, 0, 2).reshape(rows, -1)))

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        """The middle row is right to rounding."""
        (rows, columns), width = shape, self.tiling.window.size[1]
        tiles = self.term.tiles(columns // 3)
        terms = self.term.unpack(arrays, (rows, tiles * TERMS * self.channels * width))
        top, plus, minus, bottom = np.moveaxis(terms.reshape(rows, tiles, TERMS, self.channels, width), 2, 0)
        return np.stack([top, plus - minus, bottom], axis=3).reshape(rows, -1)[:, :columns]
