"""Sparse weights in words, as a single array that is read from front to back."""

import math
from dataclasses import dataclass

import numpy as np

from sparsec.formats.format import Arrays, Format
from sparsec.formats.tiled import ranks
from sparsec.formats.words import Word, Words, gathered_words, neighbour_words
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

_TOKENS = 64  # of a panel, in whose 32-bit cells the offsets count


@dataclass(frozen=True, kw_only=True)
class Stream(Format):
    """The inputs are cut into tiles whose activations stay in L1. Each gives its number of slices, and then for each:

    - in 16 bits each, its length and its `height` rows
    - for each step, a word for each row, and then in 16 bits each the words' offsets into the tile's activations

    Each of these parts is padded to whole words. Rows are sorted by length, so little else is padding. A slice that is
    short of rows names its first one again, with words of zeros.
    """

    word: Word
    tile: int = 384  # a multiple of the word's inputs, with at most 256 KiB of activations
    height: int = 1
    blocks: bool = False  # a word is a block of neighbouring inputs, and not any non-zeros of a row
    every_row: bool = False  # the first tile lists even the empty rows, so that it can set the sums

    @property
    def family(self) -> str:
        return "sell" if self.gathered else "bsr"

    @property
    def name(self) -> str:
        return "sell" if self.gathered else f"bsr1x{self.word.inputs}"

    @property
    def gathered(self) -> bool:
        return not self.blocks

    @property
    def offsets(self) -> int:
        """For each word."""
        return self.word.inputs if self.gathered else 1

    @property
    def halves(self) -> tuple[int, int, int]:
        """The 16-bit parts of a word, of a slice's head, and of each of its steps."""
        word = self.word.bytes // 2
        return (
            word,
            math.ceil((1 + self.height) / word) * word,
            math.ceil(self.height * (1 + self.offsets / word)) * word,
        )

    def words(self, pattern: Pattern) -> float:
        """An estimate of how many the kernel multiplies, unless the weights are too large to fill their runs."""
        size, run = self.word.inputs, max(self.word.run, 1)
        if self.gathered:
            spare = 1.0 if self.word.run == 1 else (run * size - 1) / (2 * size)
            return pattern.nonzeros / size + min(self.segments(pattern) * spare, run * pattern.nonzeros)
        fill = pattern.block_fill.get((1, 4), 1.0)
        fill = max(fill, 1 / size) if size == 4 else max(fill, 1 / (2 - pattern.live_density))
        return pattern.nonzeros / (size * fill) + self.segments(pattern) * (run - 1) / 2

    def segments(self, pattern: Pattern) -> int:
        """How many times a row's sums pass through registers."""
        return pattern.rows * math.ceil(pattern.columns / self.tile)

    def values(self, pattern: Pattern) -> float:
        return self.words(pattern) * self.word.inputs

    def bytes(self, pattern: Pattern) -> int:
        _, head, step = self.halves
        return round(2 * (self.words(pattern) * step + self.segments(pattern) * head) / self.height)

    def cut(self, matrix: Matrix) -> Words:
        return (gathered_words if self.gathered else neighbour_words)(matrix.csr, self.word, self.tile)

    def pack(self, matrix: Matrix) -> Arrays:
        words, height, (unit, head, step) = self.cut(matrix), self.height, self.halves
        rows, tiles = -(-matrix.shape[0] // height) * height, -(-matrix.shape[1] // self.tile)
        segments = words.columns[:, 0] // self.tile * rows + words.rows
        lengths = np.bincount(segments, minlength=tiles * rows).reshape(tiles, rows)
        by_length = np.argsort(-lengths, axis=1, kind="stable")
        slice_lengths = np.take_along_axis(lengths, by_length[:, ::height], axis=1)
        listed = slice_lengths > 0
        listed[0] |= self.every_row

        sizes = np.column_stack([np.full(tiles, unit), listed * (head + step * slice_lengths)])
        starts = (np.cumsum(sizes) - sizes.ravel()).reshape(sizes.shape)
        halves = np.zeros(sizes.sum(), np.uint16)
        halves[starts[:, 0]] = listed.sum(axis=1)
        members = by_length.reshape(tiles, -1, height)
        members = np.where(members < matrix.shape[0], members, members[..., :1])
        heads = np.concatenate([slice_lengths[..., None], members], axis=2)
        halves[starts[:, 1:][listed][:, None] + np.arange(1 + height)] = heads[listed]

        order = np.argsort(segments, kind="stable")
        segments = segments[order]
        rank = np.argsort(by_length, axis=1).ravel()[segments]
        at, member = starts[segments // rows, 1 + rank // height] + head + step * ranks(lengths.ravel()), rank % height
        halves[(at + member * unit)[:, None] + np.arange(unit)] = words.values.view(np.uint16)[order]
        places = (at + height * unit + member * self.offsets)[:, None] + np.arange(self.offsets)
        halves[places] = words.columns[order] % self.tile * self._cells_per_input
        return (halves,)

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        (halves,), height, size, (unit, head, step) = arrays, self.height, self.word.inputs, self.halves
        levels, at = np.zeros((shape[0], shape[1] + size), np.float32), 0
        for first in range(0, shape[1], self.tile):
            slices, at = int(halves[at]), at + unit
            for _ in range(slices):
                length, *rows = halves[at : at + 1 + height].tolist()
                steps = halves[at + head : at + head + length * step].reshape(length, step)
                values = steps[:, : height * unit].copy().view(self.word.dtype).reshape(length, height, size)
                offsets = steps[:, height * unit :][:, : height * self.offsets].reshape(length, height, self.offsets)
                columns = first + offsets.astype(np.int64) // self._cells_per_input + np.arange(size // self.offsets)
                np.add.at(levels, (np.array(rows)[:, None], columns), values)
                at += head + length * step
        return levels[:, : shape[1]]

    @property
    def _cells_per_input(self) -> int:
        return _TOKENS * np.dtype(self.word.dtype).itemsize // 4
