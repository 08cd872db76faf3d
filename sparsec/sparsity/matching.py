"""Group the rows of a pattern so that those of a group use the same columns, and about as many."""

import numpy as np
from scipy.optimize import linear_sum_assignment

_CANDIDATES = 256  # rows that are matched among themselves; the work for each grows with this
_PADDING_COST = 2  # a padded zero takes a load and a multiplication, and a shared column saves only the load


def match_rows(used: np.ndarray, size: int) -> np.ndarray:
    """The rows of a boolean matrix that use any column, as [team][size]. A short team starts with -1."""
    lengths = used.sum(axis=1)
    rows = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    whole = len(rows) - len(rows) % size
    step = _CANDIDATES // size * size
    teams = [_match(used, lengths, rows[start : min(start + step, whole)], size) for start in range(0, whole, step)]
    rest = np.concatenate([np.full(-len(rows) % size, -1), rows[whole:]])
    return np.concatenate([*teams, rest.reshape(-1, size)])


def _match(used: np.ndarray, lengths: np.ndarray, rows: np.ndarray, size: int) -> np.ndarray:
    """Deal the rows, longest first, into `size` hands, and add one hand after another to the teams at its best."""
    first, *hands = rows.reshape(-1, size).T
    members, union = [first], used[first]
    for hand in hands:
        overlap = union.astype(np.float32) @ used[hand].T.astype(np.float32)
        padding = np.abs(lengths[first, None] - lengths[hand])
        members.append(hand[linear_sum_assignment(_PADDING_COST * padding - overlap)[1]])
        union = union | used[members[-1]]
    return np.stack(members, axis=1)
