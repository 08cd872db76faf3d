"""Storage shared by sliced ELL and BSR: blocks, cut into tiles of columns, with rows sorted by length."""

import math
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from sparsec.formats.format import Arrays, Format
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern


@dataclass(frozen=True, kw_only=True)
class Sliced(Format):
    """A tile's activations stay in the L1 cache, and sorted lengths make the loop counts predictable.

    In each tile, the rows of blocks that hold anything are sorted longest first and taken `height` at a time, as
    a slice. The arrays are:

    - tiles: their count, then for each its first column and its number of slices
    - rows: for each slice, the first row of each member
    - lengths: for each slice, its longest member's number of blocks
    - columns: for each slice, step and member, the block's first column within the tile
    - values: for each slice, step and member, the block, column by column

    A short member is padded with zeros at its own last column. A short slice repeats its last member, which then
    stores the same result twice. A block that would cross the matrix's edge is moved back inside it.
    """

    block: tuple[int, int] = (1, 1)
    height: int = 1
    tile: int = 96  # a multiple of the block's width

    @property
    def index(self) -> str:
        return "uint8" if self.tile < 256 else "uint16"

    def refusal(self, pattern: Pattern) -> str | None:
        if pattern.rows < self.block[0] or pattern.columns < self.block[1]:
            return "the layer is smaller than one {}x{} block".format(*self.block)
        return None

    def blocks(self, pattern: Pattern) -> float:
        return pattern.nonzeros / (math.prod(self.block) * pattern.block_fill.get(self.block, 1.0))

    def segments(self, pattern: Pattern) -> float:
        """How many rows of blocks, over all tiles, are expected to hold something."""
        places = math.ceil((pattern.rows - pattern.empty_rows) / self.block[0]) * math.ceil(pattern.columns / self.tile)
        return places * -math.expm1(-self.blocks(pattern) / places) if places else 0.0

    def values(self, pattern: Pattern) -> float:
        return self.blocks(pattern) * math.prod(self.block)

    def bytes(self, pattern: Pattern) -> int:
        index = np.dtype(self.index).itemsize
        entries = self.blocks(pattern) * (4 * math.prod(self.block) + index)
        return round(entries + self.segments(pattern) * (2 + index / self.height))

    def pack(self, matrix: Matrix) -> Arrays:
        last_row, last_column = (size - block for size, block in zip(matrix.shape, self.block, strict=True))
        starts, block_columns, blocks = self._blocks_of(matrix)
        block_rows, tiles = len(starts) - 1, math.ceil(matrix.shape[1] / self.tile)
        tile_of = block_columns // (self.tile // self.block[1])
        tile_starts = np.minimum(np.arange(tiles) * self.tile, last_column)
        within = np.minimum(block_columns * self.block[1], last_column) - tile_starts[tile_of]

        segment_of = np.repeat(np.arange(block_rows) * tiles, np.diff(starts)) + tile_of
        counts = np.bincount(segment_of, minlength=block_rows * tiles)
        members, slice_counts = self._slices(counts, tiles)
        lengths = counts[members[:, 0]]
        steps = (np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths))[:, None]
        own_lengths = np.repeat(counts[members], lengths, axis=0)
        firsts = np.repeat((np.cumsum(counts) - counts)[members], lengths, axis=0)
        sources = (firsts + np.minimum(steps, own_lengths - 1)).ravel()
        values = blocks[sources]
        values[(steps >= own_lengths).ravel()] = 0
        return (
            np.concatenate([[tiles], np.stack([tile_starts, slice_counts], axis=1).ravel()]).astype(np.int32),
            np.minimum(members // max(tiles, 1) * self.block[0], last_row).astype(np.uint16).ravel(),
            lengths.astype(self.index),
            within[sources].astype(self.index),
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
        blocks = values.reshape(-1, self.block[1], self.block[0])[counted]
        weight = np.zeros(shape, np.float32)
        for row, column in np.ndindex(self.block):
            np.add.at(weight, (first_rows + row, first_columns + column), blocks[:, column, row])
        return weight

    def _blocks_of(self, matrix: Matrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Block CSR: where each row of blocks starts, each block's column, and the blocks, transposed."""
        csr = matrix.csr
        if self.block == (1, 1):
            return csr.indptr, csr.indices, csr.data
        entries = csr.tocoo()
        moved, padded = [], []
        for places, size, block in zip(entries.coords, matrix.shape, self.block, strict=True):
            moved.append(np.where(places >= size - size % block, places + -size % block, places))
            padded.append(size + -size % block)
        bsr = scipy.sparse.csr_array((entries.data, tuple(moved)), shape=tuple(padded)).tobsr(self.block)
        bsr.sort_indices()
        return bsr.indptr, bsr.indices, bsr.data.swapaxes(1, 2)

    def _slices(self, counts: np.ndarray, tiles: int) -> tuple[np.ndarray, np.ndarray]:
        """The segments that make up each slice, and the number of slices in each tile."""
        used = np.flatnonzero(counts)
        tile_of = used % max(tiles, 1)
        ordered = used[np.lexsort((-counts[used], tile_of))]
        per_tile = np.bincount(tile_of, minlength=tiles)
        repeats = np.ones(len(ordered), np.int64)
        repeats[np.cumsum(per_tile)[per_tile > 0] - 1] += -per_tile[per_tile > 0] % self.height
        return np.repeat(ordered, repeats).reshape(-1, self.height), -(-per_tile // self.height)
