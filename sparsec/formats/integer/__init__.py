"""Formats whose kernels multiply integers. They pack a weight's levels, and give the sum of each row first."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sparsec.formats.format import Arrays, Format
from sparsec.formats.integer.cells import pack_cells, slice_cells, unpack_cells
from sparsec.formats.integer.words import WORD, gathered_words, holdable, neighbour_words
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

DENSE_ROWS = 4


@dataclass(frozen=True, kw_only=True)
class Integer(Format):
    tile: int = 384  # inputs whose activations are used together: a multiple of 4, up to 4096
    height: int = 1  # sparse rows that are multiplied together
    saturating: bool = False  # whether the instruction adds pairs of products in 16 bits

    gathered: ClassVar[bool] = False

    @property
    def offsets_per_word(self) -> int:
        return WORD if self.gathered else 1

    def words(self, pattern: Pattern) -> float:
        """An estimate of how many the kernel multiplies."""
        return pattern.nonzeros / (WORD * pattern.block_fill.get((1, WORD), 1.0))

    def segments(self, pattern: Pattern) -> int:
        """How many times a row's sums pass through registers."""
        return pattern.rows * math.ceil(pattern.columns / self.tile)

    def bytes(self, pattern: Pattern) -> int:
        head, step = slice_cells(self.height, self.offsets_per_word)
        return round(4 * (self.words(pattern) * step + self.segments(pattern) * head) / self.height) + 8 * pattern.rows

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        return unpack_cells(arrays[1], shape, self.tile, self.height, self.offsets_per_word).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class IntegerBlocks(Integer):
    """Blocks of four neighbouring inputs."""

    @property
    def name(self) -> str:
        return "bsr1x4-int8"

    def pack(self, matrix: Matrix) -> Arrays:
        words = neighbour_words(matrix.csr, self.saturating)
        return _row_sums(matrix), pack_cells(words, matrix.shape, self.tile, self.height)


@dataclass(frozen=True, kw_only=True)
class IntegerGathered(Integer):
    """Unstructured zeros: any four non-zeros of a row make a word."""

    gathered = True

    @property
    def name(self) -> str:
        return "sell-int8"

    def words(self, pattern: Pattern) -> float:
        return pattern.nonzeros / WORD + min(
            self.segments(pattern) * (1.0 if self.saturating else 0.4), pattern.nonzeros
        )

    def pack(self, matrix: Matrix) -> Arrays:
        words = gathered_words(matrix.csr, self.saturating, self.tile)
        return _row_sums(matrix), pack_cells(words, matrix.shape, self.tile, self.height)


@dataclass(frozen=True, kw_only=True)
class IntegerDense(Integer):
    """The row sums; as blocks, what the words could not hold; and the words.

    For each tile, those are in groups of DENSE_ROWS rows, each stored column by column, and then the rows left over.
    """

    @property
    def name(self) -> str:
        return "dense-int8"

    def words(self, pattern: Pattern) -> float:
        return pattern.rows * math.ceil(pattern.columns / WORD)

    def bytes(self, pattern: Pattern) -> int:
        return round(4 * self.words(pattern)) + 8 * pattern.rows

    def pack(self, matrix: Matrix) -> Arrays:
        rows, columns = matrix.shape
        levels = np.zeros((rows, columns + -columns % WORD), np.int16)
        levels[:, :columns] = matrix.dense()
        held = holdable(levels, self.saturating)
        rest = neighbour_words(Matrix(levels - held).csr, self.saturating)
        words = held.astype(np.int8).view(np.int32)
        return (
            levels.sum(axis=1, dtype=np.int32),
            pack_cells(rest, matrix.shape, self.tile, self.height, every_row=False),
            np.concatenate([part.ravel() for part in self._in_order(words)]),
        )

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        words, at = np.empty((shape[0], math.ceil(shape[1] / WORD)), np.int32), 0
        for part in self._in_order(words):
            part[...], at = arrays[2][at : at + part.size].reshape(part.shape), at + part.size
        return super().unpack(arrays, shape) + words.view(np.int8)[:, : shape[1]]

    def _in_order(self, words: np.ndarray) -> list[np.ndarray]:
        groups, parts = len(words) // DENSE_ROWS, []
        for start in range(0, words.shape[1], self.tile // WORD):
            tile = words[:, start : start + self.tile // WORD]
            parts.append(tile[: groups * DENSE_ROWS].reshape(groups, DENSE_ROWS, tile.shape[1]).swapaxes(1, 2))
            parts.append(tile[groups * DENSE_ROWS :])
        return parts


def _row_sums(matrix: Matrix) -> np.ndarray:
    return matrix.csr.astype(np.int32).sum(axis=1).astype(np.int32)
