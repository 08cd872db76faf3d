"""A convolution's weight as a compressed tree: channel tile, output channel, then input channel and tap."""

import math
from dataclasses import dataclass

import numpy as np

from sparsec.formats.convolution.tiling import Tiling
from sparsec.formats.format import Arrays, Format
from sparsec.formats.tiled import ranks
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

OFFSET_UNIT = 2  # fp32 values; x86 scales an index by 8 bytes for free
_LARGEST_OFFSET = np.iinfo(np.uint16).max


@dataclass(frozen=True)
class Csf(Format):
    """The leaves hold offsets into the staged tile, so the product never decodes a channel or a tap.

    Rows are taken `block` at a time, and a block has an entry for each column that any of its rows uses. In each tile
    of `channels` inputs, the blocks are sorted longest first and taken `height` at a time, as a slice. The arrays are:

    - rows: for each tile, slice and member, the rows of its block
    - lengths: for each tile and slice, its longest member's number of entries
    - offsets: for each tile, slice, step and member, where its inputs are staged
    - values: for each of those, the block's weights

    A short member is padded with entries that read zeros. A short block or slice repeats its last row or member.
    """

    tiling: Tiling
    channels: int
    block: int = 1
    height: int = 1
    family: str = "csf"  # "dense" stores zeros too, and leaves out only whole rows and columns

    terms = spread = 1  # as `Winograd` has them: the products that make up a sum, and the pixels that a lane stands for

    @property
    def name(self) -> str:
        return f"bsr{self.block}x1" if self.family == "bsr" else self.family

    @property
    def row_multiple(self) -> int:
        return self.block * self.height

    def refusal(self, pattern: Pattern) -> str | None:
        if self.tiling.staged_vectors(self.channels) * self.tiling.lanes > _LARGEST_OFFSET * OFFSET_UNIT:
            return "16-bit offsets cannot span the inputs of one tile of pixels"
        return None

    @property
    def term(self) -> "Csf":
        return self

    @property
    def staging(self) -> Tiling:
        return self.tiling

    @property
    def sums(self) -> int:
        """The vectors that a row keeps between tiles of channels."""
        return self.tiling.vectors

    @property
    def tile(self) -> int:
        """In columns of the weight."""
        return self.channels * self.tiling.window.taps

    def tiles(self, columns: int) -> int:
        return math.ceil(columns / self.tile)

    def values(self, pattern: Pattern) -> float:
        return self.entries(pattern) * self.block

    def entries(self, pattern: Pattern) -> float:
        """Without the padding of short members."""
        if self.family == "dense":
            return math.ceil((pattern.rows - pattern.empty_rows) / self.block) * (
                pattern.columns - pattern.empty_columns
            )
        return pattern.nonzeros / (self.block * pattern.block_fill.get((self.block, 1), 1.0))

    def bytes(self, pattern: Pattern) -> int:
        heads = self.tiles(pattern.columns) * pattern.rows * (2 + 2 / self.row_multiple)
        return round(self.entries(pattern) * (4 * self.block + 2) + heads)

    def pack(self, matrix: Matrix) -> Arrays:
        weight = matrix.dense()
        blocks, used = self._blocks(weight != 0)
        offsets = self._offsets()
        parts = []
        for start in range(0, weight.shape[1], len(offsets)):
            columns = slice(start, start + len(offsets))
            parts.append(self._pack_tile(weight[:, columns], blocks, used[:, columns], offsets))
        return tuple(np.concatenate(arrays, axis=None) for arrays in zip(*parts, strict=True))

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        rows, lengths, offsets, values = arrays
        own = self._offsets()
        column_at = np.zeros(int(own.max()) + 1, np.int64)
        column_at[own] = np.arange(len(own))
        tiles = np.arange(len(lengths)) // (len(lengths) // self.tiles(shape[1]))
        columns = np.repeat(tiles, lengths.astype(np.int64) * self.height) * len(own) + column_at[offsets]
        rows = np.repeat(rows.reshape(len(lengths), -1), lengths, axis=0).reshape(-1, self.block)
        real = offsets > 0
        weight = np.zeros(shape, np.float32)
        weight[rows[real], columns[real, None]] = values.reshape(-1, self.block)[real]
        return weight

    def _offsets(self) -> np.ndarray:
        return (self.tiling.places(self.channels) * (self.tiling.lanes // OFFSET_UNIT)).astype(np.uint16)

    def _blocks(self, nonzero: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each block's rows, and the columns that it stores."""
        if self.family != "dense":
            blocks = _in_groups(np.arange(len(nonzero)), self.block)
            return blocks, nonzero[blocks].any(axis=1)
        live = np.count_nonzero(nonzero, axis=1) > 0
        blocks = _in_groups(np.argsort(~live, kind="stable"), self.block)
        return blocks, live[blocks[:, :1]] & nonzero.any(axis=0)

    def _pack_tile(self, weight: np.ndarray, blocks: np.ndarray, used: np.ndarray, offsets: np.ndarray) -> Arrays:
        counts = used.sum(axis=1)
        slices = _in_groups(np.argsort(-counts, kind="stable"), self.height)
        members, lengths = slices.ravel(), counts[slices[:, 0]]
        member, column = np.nonzero(used[members])
        steps = (np.cumsum(lengths) - lengths)[member // self.height] + ranks(counts[members])
        places = steps * self.height + member % self.height
        stored = np.zeros(lengths.sum() * self.height, np.uint16)
        values = np.zeros((len(stored), self.block), np.float32)
        stored[places] = offsets[column]
        values[places] = weight[blocks[members]].swapaxes(1, 2)[member, column]
        return blocks[members].astype(np.uint16), lengths.astype(np.uint16), stored, values


def _in_groups(items: np.ndarray, size: int) -> np.ndarray:
    return np.pad(items, (0, -len(items) % size), "edge").reshape(-1, size)
