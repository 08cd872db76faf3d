"""Sliced ELL and BSR: blocks, cut into tiles of columns, with rows sorted by length."""

import math
from dataclasses import dataclass

import numpy as np

from sparsec.formats.format import Arrays
from sparsec.formats.tiled import Tiled, ranks
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern


@dataclass(frozen=True, kw_only=True)
class Sliced(Tiled):
    """A tile's activations stay in the L1 cache, and sorted lengths make the loop counts predictable.

    In each tile, the rows of blocks that hold anything are sorted longest first and taken `height` at a time, as
    a slice. The arrays are:

    - tiles: their count, then for each its first column and its number of slices
    - rows: for each slice, the first row of each member
    - lengths: for each slice, its longest member's number of blocks
    - columns: for each slice, step and member, the block's first column within the tile
    - values: for each slice, step and member, the block, column by column

    A short member is padded with zeros at its own last column. A short slice repeats its last member, which then
    stores the same result twice.
    """

    def tiles_of_row(self, columns: int) -> float:
        return max(columns / self.tile, 1)

    def values(self, pattern: Pattern) -> float:
        return self.blocks(pattern) * math.prod(self.block)

    def bytes(self, pattern: Pattern) -> int:
        index = np.dtype(self.index).itemsize
        entries = self.blocks(pattern) * (4 * math.prod(self.block) + index)
        return round(entries + self.segments(pattern) * (2 + index / self.height))

    def pack(self, matrix: Matrix) -> Arrays:
        cut = self.cut(matrix)
        counts, tiles = cut.counts.ravel(), len(cut.tile_starts)
        members, slice_counts = self._slices(counts, tiles)
        lengths = counts[members[:, 0]]
        steps = ranks(lengths)[:, None]
        own_lengths = np.repeat(counts[members], lengths, axis=0)
        firsts = np.repeat((np.cumsum(counts) - counts)[members], lengths, axis=0)
        sources = (firsts + np.minimum(steps, own_lengths - 1)).ravel()
        values = cut.blocks[sources]
        values[(steps >= own_lengths).ravel()] = 0
        return (
            np.concatenate([[tiles], np.stack([cut.tile_starts, slice_counts], axis=1).ravel()]).astype(np.int32),
            self.first_rows(members // max(tiles, 1), matrix.shape[0]).astype(np.uint16).ravel(),
            lengths.astype(self.index),
            cut.columns[sources].astype(self.index),
            values.ravel(),
        )

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        tiles, rows, lengths, columns, values = arrays
        members = rows.reshape(-1, self.height).astype(np.int64)
        repeated = np.diff(members, axis=1, prepend=-1) == 0
        tile_starts = np.repeat(tiles[1::2], tiles[2::2])
        counted = ~np.repeat(repeated, lengths, axis=0).ravel()
        first_rows = np.repeat(members, lengths, axis=0).ravel()[counted]
        first_columns = (np.repeat(tile_starts, lengths.astype(np.int64) * self.height) + columns)[counted]
        return self.scattered(
            first_rows, first_columns, values.reshape(len(counted), math.prod(self.block))[counted], shape
        )

    def _slices(self, counts: np.ndarray, tiles: int) -> tuple[np.ndarray, np.ndarray]:
        """The segments that make up each slice, and the number of slices in each tile."""
        used = np.flatnonzero(counts)
        tile_of = used % max(tiles, 1)
        ordered = used[np.lexsort((-counts[used], tile_of))]
        per_tile = np.bincount(tile_of, minlength=tiles)
        repeats = np.ones(len(ordered), np.int64)
        repeats[np.cumsum(per_tile)[per_tile > 0] - 1] += -per_tile[per_tile > 0] % self.height
        return np.repeat(ordered, repeats).reshape(-1, self.height), -(-per_tile // self.height)


@dataclass(frozen=True, kw_only=True)
class Sell(Sliced):
    """Sliced ELL, the usual choice for unstructured zeros."""

    family = "sell"


@dataclass(frozen=True, kw_only=True)
class Bsr(Sliced):
    """Block sparse rows: one index for each block, and one load of the input for all of a block's rows."""

    family = "bsr"

    @property
    def name(self) -> str:
        return "bsr{}x{}".format(*self.block)
