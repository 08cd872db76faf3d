"""Every int8 weight, for an instruction set that adds products in 16 bits before it widens them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from sparsec.formats.format import Arrays, Format
from sparsec.formats.stream import Stream
from sparsec.formats.words import WORD, Word, holdable
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

USUAL_RUN = 4

_RUNS = (2, 3, 4, 5, 6, 8, 12, 16, 32)
_SPAN = 257  # of the sizes of the weights that meet in 16 bits: 255 * 257 is the range of an int16
_REST_COST, _REST_SIZE = 2.0, 100  # of a word in the rest: in multiplications, and the excess that it takes
_REST_TILE, _REST_RUN = 2048, 2


@dataclass(frozen=True)
class Runs:
    """Rows are sorted by the size of their weights, so that the `height` rows of a group suit one length of run."""

    rows: np.ndarray  # [groups, height]. A short group names a row again, with words of zeros
    lengths: np.ndarray  # [groups]
    held: np.ndarray  # [rows + 1, whole words], with a row of zeros last
    rest: Matrix


@dataclass(frozen=True, kw_only=True)
class DenseRuns(Format):
    """A run's products are added in 16 bits, starting from an offset that keeps every possible sum in range.

    The smaller the weights, the longer a run can be. The arrays are:

    - rest: what would overflow, as sparse blocks
    - groups: for each, its length of run, its rows, and where their sums start, which cancels the offsets
    - words: for each tile, group and run, an offset for each row, and then a word for each step and row
    """

    word: Word
    height: int
    tile: int

    family = "dense"

    @property
    def row_multiple(self) -> int:
        return self.height

    @property
    def rest(self) -> Stream:
        return Stream(word=replace(self.word, run=_REST_RUN), tile=_REST_TILE, blocks=True)

    def values(self, pattern: Pattern) -> float:
        return pattern.rows * pattern.columns

    def bytes(self, pattern: Pattern) -> int:
        words = math.ceil(pattern.columns / WORD)
        return pattern.rows * (words + math.ceil(words / USUAL_RUN)) * WORD

    def split(self, matrix: Matrix) -> Runs:
        rows, columns = matrix.shape
        levels = np.zeros((rows + 1, columns + -columns % WORD), np.int16)
        levels[:rows, :columns] = matrix.dense()
        held = holdable(levels, self.word)
        loads = _loads(held)
        order = np.argsort(-loads[:rows].sum(axis=1), kind="stable")
        members = np.append(order, np.full(-rows % self.height, rows)).reshape(-1, self.height)
        costs = [_costs(loads, self._starts(columns, run))[members].sum(axis=1) for run in _RUNS]
        lengths = np.array(_RUNS)[np.argmin(costs, axis=0)]
        for run in np.unique(lengths):
            own = members[lengths == run].ravel()
            held[own] = _within_span(held[own], self._starts(columns, run))
        return Runs(members, lengths, held, Matrix((levels - held)[:rows, :columns]))

    def pack(self, matrix: Matrix) -> Arrays:
        runs, (rows, columns) = self.split(matrix), matrix.shape
        openings = np.zeros(runs.rows.shape, np.int64)
        pieces: dict[int, list[np.ndarray]] = {}  # of each group, one for each tile
        for run in np.unique(runs.lengths):
            groups, starts = np.flatnonzero(runs.lengths == run), self._starts(columns, run)
            held = runs.held[runs.rows[groups]]
            below, above = (_spans(_loads(side(held, 0)), starts) * np.int32(255) for side in (np.minimum, np.maximum))
            offsets = np.clip(0, below - 2**15, 2**15 - 1 - above)
            openings[groups] = -offsets.sum(axis=2)
            steps = np.insert(held.astype(np.int8).view(np.int32), starts, offsets.astype(np.int16).view(np.int32), 2)
            edges = (starts + np.arange(len(starts)))[starts % (self.tile // WORD) == 0][1:]
            pieces |= {int(group): np.split(own.T, edges) for group, own in zip(groups, steps, strict=True)}
        table = np.column_stack([runs.lengths, np.where(runs.rows < rows, runs.rows, runs.rows[:, :1]), openings])
        tiles = zip(*(pieces[group] for group in range(len(table))), strict=True)
        words = np.concatenate([piece.ravel() for tile in tiles for piece in tile])
        return *self.rest.pack(runs.rest), table.astype(np.int32).ravel(), words.view(np.int8)

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        words, steps = math.ceil(shape[1] / WORD), iter(arrays[2].reshape(-1, self.height, WORD))
        levels = np.zeros((shape[0], words, WORD), np.float32)
        for first in range(0, words, self.tile // WORD):
            for run, *rows in arrays[1].reshape(-1, 1 + 2 * self.height)[:, : 1 + self.height]:
                for word in range(first, min(first + self.tile // WORD, words)):
                    if (word - first) % run == 0:
                        next(steps)
                    np.add.at(levels[:, word], rows, next(steps))
        return self.rest.unpack(arrays[:1], shape) + levels.reshape(shape[0], -1)[:, : shape[1]]

    def _starts(self, columns: int, run: int) -> np.ndarray:
        """The first word of each run. One that ends a tile may be short."""
        return np.flatnonzero(np.arange(math.ceil(columns / WORD)) % (self.tile // WORD) % run == 0)


def _loads(levels: np.ndarray) -> np.ndarray:
    """What each word adds to the spans of its two 16-bit sums, side by side."""
    return abs(levels[..., ::2]) + abs(levels[..., 1::2])


def _spans(loads: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Two for each run. Both are added at once, as neither can carry."""
    return np.add.reduceat(loads.view(np.int32), starts, axis=-1, dtype=np.int32).view(np.int16)


def _excess(loads: np.ndarray, starts: np.ndarray) -> np.ndarray:
    spans = _spans(loads, starts)
    return np.maximum(np.maximum(spans[:, ::2], spans[:, 1::2]), _SPAN) - _SPAN


def _costs(loads: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each row, the multiplications that widen its runs, and those of its rest."""
    return len(starts) + _REST_COST * ((_excess(loads, starts) + (_REST_SIZE - 1)) // _REST_SIZE).sum(axis=1)


def _within_span(levels: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Shrink the few words that can best take each run's excess."""
    loads, words = _loads(levels), levels.reshape(len(levels), -1, WORD)
    lengths = np.diff(starts, append=words.shape[1])
    rows, runs = np.nonzero(_excess(loads, starts))
    excess = np.maximum(_spans(loads, starts).reshape(len(levels), -1, 2)[rows, runs] - _SPAN, 0)
    while len(rows):
        places = starts[runs, None] + np.minimum(np.arange(lengths[0]), lengths[runs, None] - 1)
        own = _loads(words.view(np.int64)[rows[:, None], places, 0].view(np.int16))
        relief = np.minimum(own[:, ::2], excess[:, :1]) + np.minimum(own[:, 1::2], excess[:, 1:])
        chosen = starts[runs] + relief.argmax(axis=1)
        for place in range(WORD):
            weights = words[rows, chosen, place]
            taken = np.minimum(abs(weights), excess[:, place // 2])
            words[rows, chosen, place] = weights - np.sign(weights) * taken
            excess[:, place // 2] -= taken
        left = (excess[:, 0] | excess[:, 1]) > 0
        rows, runs, excess = rows[left], runs[left], excess[left]
    return levels
