"""An integer convolution as a product with the unfolded image, which has a line for each channel and window tap."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse

from sparsec.formats.convolution.tiling import Window
from sparsec.formats.format import Arrays, Format
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern


@dataclass(frozen=True)
class Lines:
    """The order of the unfolded image's lines. It is free, so it follows the weight's blocks."""

    taps: int
    groups: int = 1
    by_tap: bool = False  # neighbours are channels at one tap, and not one channel's taps

    def sources(self, channels: int) -> tuple[np.ndarray, np.ndarray]:
        """Each line's channel and tap."""
        lines = np.arange(channels * self.taps)
        return (lines % channels, lines // channels) if self.by_tap else (lines // self.taps, lines % self.taps)

    def arranged(self, weight: Matrix) -> Matrix:
        """With a column for each line. The groups lie along the diagonal."""
        if self.groups == 1 and not self.by_tap:
            return weight
        entries, (rows, columns) = weight.csr.tocoo(), weight.shape
        places = self._places(columns)[entries.row // (rows // self.groups), entries.col]
        return Matrix(scipy.sparse.csr_array((entries.data, (entries.row, places)), (rows, columns * self.groups)))

    def restored(self, arranged: np.ndarray) -> np.ndarray:
        rows, columns = len(arranged), arranged.shape[1] // self.groups
        return np.take_along_axis(arranged, self._places(columns).repeat(rows // self.groups, axis=0), axis=1)

    def _places(self, columns: int) -> np.ndarray:
        channel, tap = self.sources(columns * self.groups // self.taps)
        return np.argsort(channel * self.taps + tap).reshape(self.groups, columns)


@dataclass(frozen=True)
class Unfolded(Format):
    product: Any  # a format of integers
    window: Window
    lines: Lines
    whole_groups: bool = False  # a dense layer of several groups: the sparse product skips what lies between them
    multiply: Any = field(default=None, repr=False, compare=False)  # the product's TIR, as its method gave it

    @property
    def family(self) -> str:
        return "dense" if self.whole_groups else str(self.product.family)

    @property
    def name(self) -> str:
        return f"dense-{self.product.encoding.name}" if self.whole_groups else str(self.product.name)

    @property
    def spellings(self) -> set[str]:
        return super().spellings if self.whole_groups else set(self.product.spellings)

    def bytes(self, pattern: Pattern) -> int:
        return int(self.product.bytes(pattern))

    def pack(self, matrix: Matrix) -> Arrays:
        return tuple(self.product.pack(self.lines.arranged(matrix)))

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        return self.lines.restored(self.product.unpack(arrays, (shape[0], shape[1] * self.lines.groups)))
