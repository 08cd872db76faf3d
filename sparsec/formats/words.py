"""Cut weights into words: the values that one lane of a dot-product instruction multiplies at once.

An int8 weight that one word cannot hold becomes a sum of several. That happens when it is beyond int8, as it can be
once its zero-point is subtracted, and where products that are added in 16 bits could overflow them.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse

WORD = 4  # bytes of a lane
_ROOM = 128  # for the weights of one sign that meet in 16 bits: 255 * 128 fits in an int16, and 255 * 129 does not
_UNOPENED, _FULL = 1 << 9, 1 << 14


@dataclass(frozen=True)
class Word:
    inputs: int = 1
    dtype: str = "float32"  # of each value
    splits: bool = False  # whether a weight may need several words
    run: int = 0  # of so many words, each pair of products is added in 16 bits; 0 if none are

    @property
    def bytes(self) -> int:
        return self.inputs * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Words:
    rows: np.ndarray  # [words]
    columns: np.ndarray  # [words, 1]: the first of its neighbouring inputs; or [words, inputs]: any
    values: np.ndarray  # [words, inputs]


def holdable(values: np.ndarray, word: Word) -> np.ndarray:
    """As much of each weight as a word can take, of [..., inputs]."""
    if not word.splits:
        return values
    held = np.clip(values, -128, 127)
    if word.run:
        first, second = held[..., ::2], held[..., 1::2]
        second[...] = np.clip(second, -_ROOM - np.minimum(first, 0), _ROOM - np.maximum(first, 0))
    return held


def neighbour_words(levels: scipy.sparse.csr_array, word: Word, tile: int) -> Words:
    """A word for each aligned block of inputs that holds a non-zero."""
    rows, columns, size = _rows_of(levels), levels.indices, word.inputs
    opens = _changes(rows, columns // size)
    left = np.zeros((np.count_nonzero(opens), size), np.int16)
    left[np.cumsum(opens) - 1, columns % size] = levels.data
    rows, columns = rows[opens], columns[opens] // size * size
    parts: list[tuple[np.ndarray, ...]] = []
    while not parts or len(left):
        held = holdable(left, word)
        parts.append((rows, columns, held))
        left = left - held
        unfinished = left.any(axis=1)
        rows, columns, left = rows[unfinished], columns[unfinished], left[unfinished]
    rows, columns, values = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    if word.run < 2:
        return Words(rows, columns[:, None], values.astype(word.dtype))
    loads = np.concatenate([np.maximum(sign * values.T, 0).reshape(size // 2, 2, -1).sum(axis=1) for sign in (1, -1)])
    order, places = _fill_runs(_segments(rows, columns, levels, tile), loads, word.run)
    rows, columns, values = _in_groups(rows[order], columns[order], values[order], places, word.run)
    return Words(rows.repeat(word.run), columns.reshape(-1, 1), values.reshape(-1, size).astype(word.dtype))


def gathered_words(levels: scipy.sparse.csr_array, word: Word, tile: int) -> Words:
    """Words of the non-zeros that a row has within a tile of inputs, wherever they are."""
    rows, columns, values = _rows_of(levels), levels.indices, levels.data.astype(np.int16)
    if word.splits:
        rows, columns, values = _within_int8(rows, columns, values)
    segments, run = _segments(rows, columns, levels, tile), max(word.run, 1)
    if run > 1:
        order, places = _fill_runs(segments, np.maximum([values, -values], 0), run * word.inputs)
    elif word.run:
        order = np.argsort(segments * 256 + values, kind="stable")
        order, places = _pair_opposites(order, segments[order], values)
    else:
        order = np.argsort(segments, kind="stable")
        places = _places(segments[order])
    rows, columns, values = _in_groups(rows[order], columns[order], values[order], places, run * word.inputs)
    return Words(rows.repeat(run), columns.reshape(-1, word.inputs), values.reshape(-1, word.inputs).astype(word.dtype))


def _segments(rows: np.ndarray, columns: np.ndarray, matrix: scipy.sparse.csr_array, tile: int) -> np.ndarray:
    """A number for each row's part in each tile."""
    return rows * -(-matrix.shape[1] // tile) + columns // tile


def _in_groups(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, places: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """So many places to a group. An unused one has a zero, and reads an input that is read anyway."""
    opens = places % size == 0
    group = np.cumsum(opens) - 1
    grouped_columns = np.repeat(columns[opens, None], size, axis=1)
    grouped_values = np.zeros((*grouped_columns.shape, *values.shape[1:]), values.dtype)
    grouped_columns[group, places % size], grouped_values[group, places % size] = columns, values
    return rows[opens], grouped_columns, grouped_values


def _fill_runs(segments: np.ndarray, loads: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Deal each segment's entries to few runs of `size` places, such that none of a run's `loads` exceeds the room.

    The heaviest entry goes first, to the run that it burdens least. All segments take their turns together.
    Returns the entries' new order, and each one's place in its segment.
    """
    order = np.lexsort((-loads.max(axis=0, initial=0), segments))
    loads, starts = loads[:, order].astype(np.int16), np.flatnonzero(_changes(segments[order]))
    counts, places = np.diff(starts, append=len(order)), np.zeros(len(order), np.int64)
    if not len(order):
        return order, places
    heaviest = np.add.reduceat(loads, starts, axis=1, dtype=np.int64).max(axis=0)
    fewest = np.maximum(-(-heaviest // _ROOM), -(-counts // size))
    longest_first = np.argsort(-counts)
    starts, counts, opened = starts[longest_first], counts[longest_first], fewest[longest_first]
    filled, borne = np.zeros((len(starts), 0), np.int16), np.zeros((len(loads), len(starts), 0), np.int16)
    for turn in range(counts[0]):
        if (lacking := opened.max() + 1 - filled.shape[1]) > 0:
            filled, borne = np.pad(filled, ((0, 0), (0, lacking))), np.pad(borne, ((0, 0), (0, 0), (0, lacking)))
        active = np.arange(np.count_nonzero(counts > turn))
        own = loads[:, starts[active] + turn]
        burden = ((borne[:, : len(active)] + own[..., None]) * (own[..., None] > 0)).max(axis=0)
        burden[(burden > _ROOM) | (filled[: len(active)] == size)] = _FULL
        burden[np.arange(filled.shape[1]) >= opened[active, None]] = _UNOPENED
        run = burden.argmin(axis=1)
        places[starts[active] + turn] = run * size + filled[active, run]
        borne[:, active, run] += own
        filled[active, run] += 1
        opened[active] = np.maximum(opened[active], run + 1)
    by_place = np.lexsort((places, segments[order]))
    return order[by_place], places[by_place]


def _pair_opposites(order: np.ndarray, segments: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair each segment's smallest with its largest, since opposite signs cannot saturate. Pairs that still could part.

    `order` sorts each segment by value. Returns the new order, and each entry's place in its segment.
    """
    rank, from_end = _places(segments), _places(segments[::-1])[::-1]
    turn = np.where(rank <= from_end, 2 * rank, 2 * from_end + 1)
    folded = np.empty_like(order)
    folded[np.arange(len(order)) - rank + turn] = order
    paired = values[folded]
    parted = (rank % 2 == 1) & (np.abs(paired + np.roll(paired, 1)) > _ROOM)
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
