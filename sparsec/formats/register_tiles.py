"""Register tiles: rows that have many columns in common are multiplied together, and share the loads of the input."""

import math
from dataclasses import dataclass

import numpy as np

from sparsec.formats.format import Arrays
from sparsec.formats.tiled import Tiled, ranks
from sparsec.sparsity.matching import match_rows
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

_LUCK = 2.0  # deviations by which a matched partner's overlap beats a random one's


@dataclass(frozen=True, kw_only=True)
class RegisterTiles(Tiled):
    """In each tile, the rows that hold anything are matched into teams of `height`.

    A team has a loop for the columns that all its rows use, one for those that all but one use, and so on down to
    single rows. Each step of a loop has one column for every subset of that size, so all the sums stay busy. Columns
    that do not fill a step move down to the next loop, and the last loop is padded with zeros. The arrays are:

    - tiles: their count, then for each its first column and its number of teams
    - rows: each team's members. A short team starts with copies of its last row, which have no weights.
    - lengths: the steps of each team's loops
    - columns: for each team, loop, step and subset, the column within the tile
    - values: in the same order, one for each row of the subset
    """

    family = "tiles"
    height: int = 2

    @property
    def name(self) -> str:
        return f"tiles{self.height}"

    @property
    def subsets(self) -> list[list[list[int]]]:
        """For each loop, the members of each of its subsets."""
        members = [[row for row in range(self.height) if mask >> row & 1] for mask in range(1 << self.height)]
        return [[subset for subset in members if len(subset) == size] for size in range(self.height, 0, -1)]

    def loads(self, pattern: Pattern) -> float:
        """An estimate of the stored columns."""
        density = pattern.live_density
        shared = density + _LUCK * (1 - density) / math.sqrt(min(self.tile, max(pattern.columns, 1)))
        shared = min(max(shared, 2 * pattern.block_fill[2, 1] - 1, 1e-6), 1.0)
        beyond_pairs = (1 - (1 - shared) ** self.height) / (self.height * shared)
        return pattern.nonzeros * (1 - shared / 2 + (beyond_pairs - 1 + shared / 2) * math.sqrt(shared))

    def values(self, pattern: Pattern) -> float:
        padding = 0 if pattern.n_of_m else (1 - pattern.live_density) * self.height / 4  # N:M rows are equally long
        return pattern.nonzeros + self.segments(pattern) * padding

    def bytes(self, pattern: Pattern) -> int:
        index = np.dtype(self.index).itemsize
        return round(4 * self.values(pattern) + index * self.loads(pattern) + self.segments(pattern) * (2 + index))

    def pack(self, matrix: Matrix) -> Arrays:
        by_column, starts = matrix.csr.tocsc(), range(0, matrix.shape[1], self.tile)
        tiles = [self._pack_tile(by_column[:, start : start + self.tile].toarray()) for start in starts]
        table = [(start, len(rows) // self.height) for start, (rows, *_) in zip(starts, tiles, strict=True)]
        rows, lengths, columns, values = map(np.concatenate, zip(*tiles, strict=True))
        header = np.concatenate([[len(tiles)], np.ravel(table)]).astype(np.int32)
        return header, rows.astype(np.uint16), lengths.astype(self.index), columns.astype(self.index), values

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        tiles, rows, lengths, columns, values = arrays
        teams, masks = self._slots(lengths.reshape(-1, self.height).astype(np.int64))
        slots, members = np.nonzero(self._members(masks))
        places = np.repeat(tiles[1::2], tiles[2::2])[teams] + columns
        return self.scattered(rows.reshape(-1, self.height)[teams[slots], members], places[slots], values, shape)

    def _pack_tile(self, tile: np.ndarray) -> Arrays:
        used = tile != 0
        rows = match_rows(used, self.height)
        present = rows >= 0
        rows = np.where(present, rows, rows[:, -1:])
        masks = ((used[rows] & present[:, :, None]) << np.arange(self.height, dtype=np.uint8)[:, None]).sum(axis=1)
        teams, columns = np.nonzero(masks)
        entries, lengths = self._level(np.stack([teams, masks[teams, columns].astype(np.int64), columns]), len(rows))

        order = np.lexsort(-lengths.T[::-1])  # equal lengths in a row make the branches predictable
        rows, lengths, entries[0] = rows[order], lengths[order], np.argsort(order)[entries[0]]
        teams, masks = self._slots(lengths)
        # Both sides sorted by team and mask: the first slots of each run take the entries, and the rest are padding.
        keys, slot_keys = entries[0] << self.height | entries[1], teams << self.height | masks
        by_key = np.argsort(slot_keys, kind="stable")
        filled = by_key[
            ranks(np.bincount(slot_keys)) < np.bincount(keys, minlength=len(rows) << self.height)[slot_keys[by_key]]
        ]
        columns = used.argmax(axis=1)[rows[teams, np.log2(masks).astype(int)]]
        columns[filled] = entries[2, np.argsort(keys, kind="stable")]
        real = np.zeros(len(masks), bool)
        real[filled] = True
        slots, members = np.nonzero(self._members(masks))
        values = np.where(real[slots], tile[rows[teams[slots], members], columns[slots]], np.float32(0))
        return rows.ravel(), lengths.ravel(), columns, values

    def _level(self, entries: np.ndarray, teams: int) -> tuple[np.ndarray, np.ndarray]:
        """Split the entries (team, mask, column) that would not fill a step. Returns all, and the loops' lengths."""
        lengths, done = np.zeros((teams, self.height), np.int64), []
        for loop, subsets in enumerate(self.subsets):
            size, masks = len(subsets[0]), _masks(subsets)
            own = np.bitwise_count(entries[1]) == size
            entries, current = entries[:, ~own], entries[:, own]
            keys = current[0] << self.height | current[1]
            counts = np.bincount(keys, minlength=teams << self.height)
            of_subsets = counts.reshape(teams, 1 << self.height)[:, masks]
            lengths[:, loop] = of_subsets.min(axis=1) if size > 1 else of_subsets.max(axis=1)
            current, rank = current[:, np.argsort(keys, kind="stable")], ranks(counts)
            kept = rank < lengths[current[0], loop]
            done.append(current[:, kept])
            rest, single = current[:, ~kept], current[:, ~kept]
            single[1] = 1 << np.array(subsets)[np.searchsorted(masks, rest[1]), rank[~kept] % size]
            rest[1] ^= single[1]
            entries = np.concatenate([entries, rest, single], axis=1)
        return np.concatenate(done, axis=1), lengths

    def _slots(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The team and the subset of each stored column."""
        per_step = np.array([len(subsets) for subsets in self.subsets])
        masks = np.concatenate([_masks(subsets) for subsets in self.subsets])
        sizes = (lengths * per_step).ravel()
        teams, loops = np.divmod(np.repeat(np.arange(len(sizes)), sizes), self.height)
        return teams, masks[(np.cumsum(per_step) - per_step)[loops] + ranks(sizes) % per_step[loops]]

    def _members(self, masks: np.ndarray) -> np.ndarray:
        return masks[:, None] >> np.arange(self.height) & 1


def _masks(subsets: list[list[int]]) -> np.ndarray:
    return (1 << np.array(subsets)).sum(axis=1)
