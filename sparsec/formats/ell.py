"""ELL and blocked ELL: within a tile every row is as long as the longest, so no row needs a number or a length."""

import math
from dataclasses import dataclass

import numpy as np

from sparsec.formats.format import Arrays
from sparsec.formats.tiled import Tiled
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

_MOST_SLOTS = 1 << 28  # beyond this, padding must not multiply the storage


@dataclass(frozen=True, kw_only=True)
class Ell(Tiled):
    """The arrays are:

    - tiles: their count, then for each its first column and its width
    - columns and values: for each tile, group of `height` rows, step and member, as in `Sliced`

    A short row is padded with zeros at its own last column. A short group repeats the last row.
    """

    @property
    def family(self) -> str:
        return "ell" if self.block == (1, 1) else "bell"

    @property
    def name(self) -> str:
        return "ell" if self.block == (1, 1) else "bell{}x{}".format(*self.block)

    def refusal(self, pattern: Pattern) -> str | None:
        if self.values(pattern) > max(_MOST_SLOTS, 4 * pattern.nonzeros):
            return "padding every row to the longest would take gigabytes"
        return super().refusal(pattern)

    def passes(self, pattern: Pattern) -> int:
        """Rows of blocks, over all tiles."""
        return math.ceil(pattern.rows / self.block[0]) * self.tiles(pattern)

    def slots(self, pattern: Pattern) -> float:
        """The longest row of a tile is at least the longest row's share, and about three deviations above the mean."""
        if not pattern.nonzeros:
            return 0.0
        mean, most = self.blocks(pattern) / self.passes(pattern), min(self.tile, pattern.columns) / self.block[1]
        chance = 0 if pattern.n_of_m else 3 * math.sqrt(mean * max(1 - mean / most, 0))
        longest = mean * pattern.longest_row * pattern.rows / pattern.nonzeros
        return self.passes(pattern) * min(max(mean + chance, longest), most)

    def values(self, pattern: Pattern) -> float:
        return self.slots(pattern) * math.prod(self.block)

    def bytes(self, pattern: Pattern) -> int:
        return round(4 * self.values(pattern) + self.slots(pattern) * np.dtype(self.index).itemsize)

    def pack(self, matrix: Matrix) -> Arrays:
        cut = self.cut(matrix)
        widths, members = cut.counts.max(axis=0), self._members(len(cut.counts))
        firsts = np.cumsum(cut.counts).reshape(cut.counts.shape) - cut.counts
        columns, values = [np.zeros(0, self.index)], [np.zeros(0, np.float32)]
        for tile in np.flatnonzero(widths):
            steps, lengths = np.arange(widths[tile])[:, None], cut.counts[members, tile][:, None]
            sources = np.where(lengths, firsts[members, tile][:, None] + np.minimum(steps, lengths - 1), 0)
            blocks = cut.blocks[sources]
            blocks[steps >= lengths] = 0
            columns.append((cut.columns[sources] * (lengths > 0)).astype(self.index).ravel())
            values.append(blocks.ravel())
        tiles = np.concatenate([[len(widths)], np.stack([cut.tile_starts, widths], axis=1).ravel()])
        return tiles.astype(np.int32), np.concatenate(columns), np.concatenate(values)

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        tiles, columns, values = arrays
        members = self._members(math.ceil(shape[0] / self.block[0]))
        order = np.concatenate([np.repeat(members, width, axis=0) for width in tiles[2::2]])
        counted = (np.diff(order, axis=1, prepend=-1) != 0).ravel()
        first_columns = np.repeat(tiles[1::2], tiles[2::2] * members.size) + columns
        blocks = values.reshape(len(counted), math.prod(self.block))[counted]
        return self.scattered(self.first_rows(order.ravel(), shape[0])[counted], first_columns[counted], blocks, shape)

    def _members(self, block_rows: int) -> np.ndarray:
        return np.minimum(np.arange(block_rows + -block_rows % self.height), block_rows - 1).reshape(-1, self.height)
