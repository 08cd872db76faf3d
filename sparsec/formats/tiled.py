"""What the formats share that cut a weight into tiles of columns, and hold blocks in them."""

import math
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from sparsec.formats.format import Format
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern


@dataclass(frozen=True)
class Cut:
    """The blocks that hold anything, row by row. A segment is the part of one row of blocks that is in one tile."""

    tile_starts: np.ndarray
    counts: np.ndarray  # [row of blocks][tile]
    columns: np.ndarray  # of each block, from its tile's start
    blocks: np.ndarray  # each stored column by column


@dataclass(frozen=True, kw_only=True)
class Tiled(Format):
    """A block that would cross the matrix's edge is moved back inside it."""

    block: tuple[int, int] = (1, 1)
    height: int = 1  # rows that are multiplied together; 1 for blocks of several rows, which can overlap
    tile: int = 96  # a multiple of the block's width

    @property
    def index(self) -> str:
        return "uint8" if self.tile < 256 else "uint16"

    def refusal(self, pattern: Pattern) -> str | None:
        if pattern.rows < self.block[0] or pattern.columns < self.block[1]:
            return "the layer is smaller than one {}x{} block".format(*self.block)
        return None

    def tiles(self, pattern: Pattern) -> int:
        return math.ceil(pattern.columns / self.tile)

    def blocks(self, pattern: Pattern) -> float:
        return pattern.nonzeros / (math.prod(self.block) * pattern.block_fill.get(self.block, 1.0))

    def segments(self, pattern: Pattern) -> float:
        """How many are expected to hold something."""
        places = math.ceil((pattern.rows - pattern.empty_rows) / self.block[0]) * self.tiles(pattern)
        return places * -math.expm1(-self.blocks(pattern) / places) if places else 0.0

    def cut(self, matrix: Matrix) -> Cut:
        last_column = matrix.shape[1] - self.block[1]
        starts, block_columns, blocks = self._blocks_of(matrix)
        block_rows, tiles = len(starts) - 1, math.ceil(matrix.shape[1] / self.tile)
        tile_of = block_columns // (self.tile // self.block[1])
        tile_starts = np.minimum(np.arange(tiles) * self.tile, last_column)
        within = np.minimum(block_columns * self.block[1], last_column) - tile_starts[tile_of]
        segment_of = np.repeat(np.arange(block_rows) * tiles, np.diff(starts)) + tile_of
        counts = np.bincount(segment_of, minlength=block_rows * tiles).reshape(block_rows, tiles)
        return Cut(tile_starts, counts, within, blocks)

    def first_rows(self, block_rows: np.ndarray, rows: int) -> np.ndarray:
        return np.minimum(block_rows * self.block[0], rows - self.block[0])

    def scattered(
        self, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]
    ) -> np.ndarray:
        """The sum of the blocks that start at these places."""
        blocks, weight = values.reshape(-1, self.block[1], self.block[0]), np.zeros(shape, np.float32)
        for row, column in np.ndindex(self.block):
            np.add.at(weight, (rows + row, columns + column), blocks[:, column, row])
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


def ranks(lengths: np.ndarray) -> np.ndarray:
    """Count from zero within each run: lengths 2, 0, 3 give 0, 1, 0, 1, 2."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
