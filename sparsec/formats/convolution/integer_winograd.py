"""Dense 3x3 filters of int8, transformed for Winograd's method in whole numbers, which gives the exact sums.

A block of m x m outputs takes (m + 2)**2 products of int16 instead of 9 m**2 of bytes. Sums may wrap in 32 bits on the
way, since all but the last step is arithmetic modulo 2**32.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparsec.formats.convolution.tiling import Window
from sparsec.formats.dense_words import DenseWords
from sparsec.formats.format import Arrays, Format
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

Rows = tuple[tuple[int, ...], ...]


class Transforms(NamedTuple):
    """Along one axis, `factor` times the outputs is results @ ((taps @ filter) * (pixels @ inputs))."""

    pixels: Rows
    taps: Rows
    results: Rows
    factor: int


TRANSFORMS = {  # by the outputs of a block's side. The points are 0, 1, -1, then 2 and -2, and infinity
    2: Transforms(
        ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, -1, 0, 1)),
        ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
        ((1, 1, 1, 0), (0, 1, -1, 1)),
        2,
    ),
    4: Transforms(
        (
            (4, 0, -5, 0, 1, 0),
            (0, -4, -4, 1, 1, 0),
            (0, 4, -4, -1, 1, 0),
            (0, -2, -1, 2, 1, 0),
            (0, 2, -1, -2, 1, 0),
            (0, 4, 0, -5, 0, 1),
        ),
        ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6)),
        ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 4)),
        24,
    ),
}


@dataclass(frozen=True)
class IntegerWinograd(Format):
    """Each term is a matrix of filters by channels, stored as `term` has it."""

    term: DenseWords
    side: int  # of a block of outputs

    family = "dense"
    name = "dense-int8"

    @property
    def transforms(self) -> Transforms:
        return TRANSFORMS[self.side]

    @property
    def span(self) -> int:
        """A block's pixels, and its terms, along one axis."""
        return self.side + 2

    @property
    def blocks(self) -> Window:
        return Window((self.span, self.span), (self.side, self.side))

    @property
    def lost_bits(self) -> int:
        """Of a sum's 32. The odd part of the factor has an inverse, and costs none."""
        factor = self.transforms.factor**2
        return (factor & -factor).bit_length() - 1

    def is_exact(self, matrix: Matrix) -> bool:
        """Whether the terms fit 16 bits, and the sums fit theirs, whatever the input."""
        levels, growth = matrix.dense(), abs(np.array(self.transforms.taps)).sum(axis=1).max() ** 2
        sums = max(levels.clip(min=0).sum(axis=1).max(), -levels.clip(max=0).sum(axis=1).min())
        return bool(growth * abs(levels).max() < 2**15 and 255 * int(sums) < 2 ** (31 - self.lost_bits))

    def terms(self, matrix: Matrix) -> np.ndarray:
        """[row of terms][column of terms][filter][channel]"""
        both = np.kron(*[np.array(self.transforms.taps, np.float32)] * 2)
        return (both @ matrix.dense().reshape(-1, 9).T).reshape(self.span, self.span, matrix.shape[0], -1)

    def bytes(self, pattern: Pattern) -> int:
        return self.span**2 * pattern.rows * math.ceil(pattern.columns / 18) * self.term.word.bytes

    def pack(self, matrix: Matrix) -> Arrays:
        return (np.concatenate([self.term.pack(Matrix(term))[-1] for row in self.terms(matrix) for term in row]),)

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        rest, own = self.term.pack(Matrix(np.zeros((shape[0], shape[1] // 9))))[0], (shape[0], shape[1] // 9)
        terms = np.array([self.term.unpack((rest, part), own).ravel() for part in np.split(arrays[0], self.span**2)])
        return np.rint(terms.T @ np.linalg.pinv(np.kron(*[self.transforms.taps] * 2)).T).reshape(shape)
