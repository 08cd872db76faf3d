"""Cut integer weights into words of four int8 values, which is what a dot-product instruction multiplies.

A weight that one word cannot hold becomes a sum of several. That happens when it is beyond int8, as it can be once
its zero-point is subtracted, and, where the instruction saturates, when a pair of products could pass 16 bits.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse

WORD = 4
_PAIR_ROOM = 128  # 255 * 128 fits in an int16, and 255 * 129 does not


@dataclass(frozen=True)
class Words:
    rows: np.ndarray  # [words]
    columns: np.ndarray  # [words, 1]: the first of four neighbours; or [words, 4]: any four
    values: np.ndarray  # int8 [words, 4]


def holdable(values: np.ndarray, saturating: bool) -> np.ndarray:
    """As much of each weight as a word can take. Neighbours along the last axis are pairs."""
    held = np.clip(values, -128, 127)
    if saturating:
        first = held[..., 0::2]
        low, high = -_PAIR_ROOM - np.minimum(first, 0), _PAIR_ROOM - np.maximum(first, 0)
        held[..., 1::2] = np.clip(held[..., 1::2], low, high)
    return held


def neighbour_words(levels: scipy.sparse.csr_array, saturating: bool) -> Words:
    """A word for each aligned block of four inputs that holds a non-zero."""
    rows, columns = _rows_of(levels), levels.indices
    opens = _changes(rows, columns // WORD)
    left = np.zeros((np.count_nonzero(opens), WORD), np.int16)
    left[np.cumsum(opens) - 1, columns % WORD] = levels.data
    rows, columns = rows[opens], columns[opens] // WORD * WORD
    parts: list[tuple[np.ndarray, ...]] = []
    while not parts or len(left):
        held = holdable(left, saturating)
        parts.append((rows, columns, held))
        left = left - held
        unfinished = left.view(np.int64)[:, 0] != 0
        rows, columns, left = rows[unfinished], columns[unfinished], left[unfinished]
    rows, columns, values = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    return Words(rows, columns[:, None], values.astype(np.int8))


def gathered_words(levels: scipy.sparse.csr_array, saturating: bool, tile: int) -> Words:
    """A word for every four non-zeros that a row has within a tile of inputs, wherever they are."""
    rows, columns, values = _within_int8(_rows_of(levels), levels.indices, levels.data.astype(np.int16))
    runs = rows * -(-levels.shape[1] // tile) + columns // tile
    order = np.argsort(runs * 256 + values if saturating else runs, kind="stable")
    if saturating:
        order, places = _pair_opposites(order, runs[order], values)
    else:
        places = _places(runs[order])
    rows, columns, values = rows[order], columns[order], values[order]
    opens = places % WORD == 0
    word = np.cumsum(opens) - 1
    word_columns = np.repeat(columns[opens, None], WORD, axis=1)  # an unused place reads a line that is read anyway
    word_values = np.zeros(word_columns.shape, np.int8)
    word_columns[word, places % WORD], word_values[word, places % WORD] = columns, values
    return Words(rows[opens], word_columns, word_values)


def _pair_opposites(order: np.ndarray, runs: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair each run's smallest with its largest, since opposite signs cannot saturate. Pairs that still could part.

    `order` sorts each run by value. Returns the new order, and each entry's place in its run.
    """
    rank, from_end = _places(runs), _places(runs[::-1])[::-1]
    turn = np.where(rank <= from_end, 2 * rank, 2 * from_end + 1)
    folded = np.empty_like(order)
    folded[np.arange(len(order)) - rank + turn] = order
    paired = values[folded]
    parted = (rank % 2 == 1) & (np.abs(paired + np.roll(paired, 1)) > _PAIR_ROOM)
    gaps = np.cumsum(parted) + np.cumsum(np.roll(parted, 1) & (rank > 0))
    return folded, rank + gaps - gaps[np.arange(len(order)) - rank]


def _within_int8(rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
    held = np.clip(values, -128, 127)
    beyond = held != values
    if not beyond.any():
        return rows, columns, values
    rest = _within_int8(rows[beyond], columns[beyond], (values - held)[beyond])
    return tuple(np.concatenate(pair) for pair in zip((rows, columns, held), rest, strict=True))


def _rows_of(matrix: scipy.sparse.csr_array) -> np.ndarray:
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int64), np.diff(matrix.indptr))


def _changes(*keys: np.ndarray) -> np.ndarray:
    return np.logical_or.reduce([np.diff(key, prepend=-1) != 0 for key in keys])


def _places(runs: np.ndarray) -> np.ndarray:
    """0, 1, 2, ... within each run of equal values."""
    positions = np.arange(len(runs))
    return positions - np.maximum.accumulate(np.where(_changes(runs), positions, 0))
