"""Dense filters of three taps, transformed so that m outputs along an axis take m + 2 products instead of 3m.

This is Winograd's F(m, 3), along one axis or both. F(2, 3) has coefficients of 1 and 1/2, so it rounds like the plain
sum. F(4, 3) loses about three bits more.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from sparsec.formats.convolution.csf import Csf
from sparsec.formats.convolution.tiling import Pair, Tiling, Window
from sparsec.formats.format import Arrays, Format
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

POINTS = {2: (1.0,), 4: (0.625, 1.5)}  # with their negatives, 0 and infinity. These round better than 1 and 2


def filter_terms(outputs: int) -> np.ndarray:
    """[term][tap], for the points 0, each one and its negative, and infinity."""
    points = np.array([0, *(sign * point for point in POINTS[outputs] for sign in (1, -1))])
    scales = (points[:, None] - points + np.eye(len(points))).prod(axis=1)
    return np.vstack([points[:, None] ** np.arange(3) / scales[:, None], [0, 0, 1]])


@dataclass(frozen=True)
class Winograd(Format):
    """Each tile of channels is stored as a tile of `term` for each term: a dense convolution of the other taps."""

    family = "dense"
    tiling: Tiling  # tall, with a multiple of `outputs[0]` vectors. A lane stands for `outputs[1]` pixels
    channels: int
    block: int
    outputs: Pair = (2, 1)  # that are computed together, down and across. An axis with 1 is not transformed

    def __repr__(self) -> str:
        """The first release had only F(2, 3) down the image, and its tuning records say nothing of `outputs`."""
        outputs = "" if self.outputs == (2, 1) else f", outputs={self.outputs}"
        return f"Winograd(tiling={self.tiling}, channels={self.channels}, block={self.block}{outputs})"

    @staticmethod
    def suits(window: Window, outputs: Pair) -> bool:
        down = window.size[0] == 3 and window.strides[0] == window.dilations[0]
        across = (window.size[1], window.strides[1], window.dilations[1]) == (3, 1, 1)
        return (down or outputs[0] == 1) and (across or outputs[1] == 1)

    @property
    def row_multiple(self) -> int:
        return self.block

    @property
    def terms(self) -> int:
        return math.prod(count + 2 for count in self.outputs if count > 1)

    @property
    def spread(self) -> int:
        return self.outputs[1]

    @property
    def sums(self) -> int:
        return self.terms * self.term.sums

    @property
    def staging(self) -> Tiling:
        """How the pixels are staged before they are transformed."""
        window, across = self.tiling.window, self.outputs[1]
        blocks = replace(window, size=(window.size[0], across + 2), strides=(window.strides[0], across))
        return replace(self.tiling, window=blocks if across > 1 else window)

    @property
    def term(self) -> Csf:
        down, across = (
            taps if count == 1 else 1 for taps, count in zip(self.tiling.window.size, self.outputs, strict=True)
        )
        window = replace(self.tiling.window, size=(down, across))
        tiling = replace(self.tiling, window=window, vectors=self.tiling.vectors // self.outputs[0])
        return Csf(tiling, self.channels, self.block, family="dense")

    def term_pattern(self, pattern: Pattern) -> Pattern:
        taps = self.tiling.window.taps // self.term.tiling.window.taps
        return replace(pattern, columns=pattern.columns // taps, empty_columns=pattern.empty_columns // taps)

    def refusal(self, pattern: Pattern) -> str | None:
        return self.term.refusal(pattern)

    def bytes(self, pattern: Pattern) -> int:
        return self.terms * self.term.bytes(self.term_pattern(pattern))

    def pack(self, matrix: Matrix) -> Arrays:
        rows, window = matrix.shape[0], self.tiling.window
        filters = matrix.dense().reshape(rows, -1, window.taps)
        filters = np.pad(filters, ((0, 0), (0, -filters.shape[1] % self.channels), (0, 0)))
        down, across = self._transforms()
        terms = filters.reshape(rows, -1, self.channels, *window.size)
        if down is not None:
            terms = np.moveaxis(np.tensordot(terms, down, (3, 1)), -1, 2)[..., None, :]
        if across is not None:
            terms = np.moveaxis(np.tensordot(terms, across, (-1, 1)), -1, -3)
        return self.term.pack(Matrix(terms.astype(np.float32).reshape(rows, -1)))

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        """Right to rounding."""
        (rows, columns), window, own = shape, self.tiling.window, self.term.tiling.window
        tiles = math.ceil(columns / window.taps / self.channels)
        terms = self.term.unpack(arrays, (rows, tiles * self.terms * self.channels * own.taps))
        down, across = (
            np.eye(taps)[:, None] if forward is None else np.linalg.pinv(forward)[..., None]
            for forward, taps in zip(self._transforms(), window.size, strict=True)
        )
        terms = terms.reshape(rows, tiles, down.shape[1], across.shape[1], self.channels, *own.size)
        filters = np.einsum("rtuvcij,yui,xvj->rtcyx", terms, down, across, optimize=True)
        return filters.reshape(rows, -1)[:, :columns].astype(np.float32)

    def _transforms(self) -> list[np.ndarray | None]:
        return [filter_terms(count) if count > 1 else None for count in self.outputs]
