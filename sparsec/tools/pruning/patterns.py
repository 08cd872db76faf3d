"""Which weights go. Scores come as [outputs, inputs] matrices, and the lowest go first."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sparsec.errors import OptionError

_LARGEST_SIDE = 4096  # of a block or an N:M group
_LEAST_SHARE = 0.02  # under a global ranking, a layer keeps at least this much of the share that the whole keeps


@dataclass(frozen=True)
class Rule:
    kind: str  # "block" (single weights are 1x1 blocks), "rows", "groups" (N:M) or "channels"
    sparsity: float
    shape: tuple[int, int] = (1, 1)  # of a block; or (n, m)
    across_layers: bool = False
    columns: np.ndarray | None = field(default=None, compare=False)  # the order that the inputs will be put in


def parse_rule(pattern: str, sparsity: float | None, across_layers: bool = False) -> Rule:
    if sparsity is not None and not (isinstance(sparsity, int | float | np.floating) and 0 <= sparsity < 1):
        raise OptionError(
            f"sparsity must be a fraction from 0 up to but not including 1, such as 0.9, not {sparsity!r}"
        )
    sized = re.fullmatch(r"(\d{1,9})([x:])(\d{1,9})", str(pattern))
    shape = (int(sized[1]), int(sized[3])) if sized else (1, 1)
    if not sized and pattern not in ("unstructured", "rows", "channels"):
        raise OptionError(f"unknown pattern {pattern!r}; use unstructured, rows, channels, a block (4x4) or N:M (2:4)")
    if not all(0 < side <= _LARGEST_SIDE for side in shape):
        raise OptionError(f"both numbers of the pattern {pattern} must be between 1 and {_LARGEST_SIDE}")
    kind = "groups" if ":" in pattern else pattern if pattern in ("rows", "channels") else "block"
    if across_layers and kind in ("groups", "rows"):
        raise OptionError(f"the pattern {pattern} fixes the zeros of every row, so it cannot be global")
    if kind == "groups":
        kept, size = shape
        if kept >= size:
            raise OptionError(f"{pattern} would keep {kept} of every {size} weights; N must be less than M, as in 2:4")
        if sparsity is not None and abs(sparsity - (1 - kept / size)) > 0.005:
            raise OptionError(f"{pattern} means a sparsity of {1 - kept / size:.3g}, not {sparsity}; give only one")
        sparsity = 1 - kept / size
    if sparsity is None:
        raise OptionError(f"the pattern {pattern} needs a sparsity, such as 0.9")
    return Rule(kind, float(sparsity), shape, across_layers)


def choose_zeros(scores: Sequence[np.ndarray], rule: Rule) -> list[np.ndarray]:
    """For each matrix, True where its weight goes."""
    if rule.columns is not None:
        ordered = choose_zeros([matrix.take(rule.columns, axis=1) for matrix in scores], replace(rule, columns=None))
        return [goes.take(np.argsort(rule.columns), axis=1) for goes in ordered]
    if rule.kind == "groups":
        kept, size = rule.shape
        return [_lowest_in_groups(matrix, size, size - kept) for matrix in scores]
    if rule.kind == "rows":
        return [_lowest_in_groups(matrix, matrix.shape[1], round(rule.sparsity * matrix.shape[1])) for matrix in scores]
    if rule.across_layers:
        return _lowest_blocks(scores, rule)
    return [_lowest_blocks([matrix], rule)[0] for matrix in scores]


def _lowest_in_groups(scores: np.ndarray, size: int, count: int) -> np.ndarray:
    rows, columns = scores.shape
    groups = np.pad(scores, ((0, 0), (0, -columns % size)), constant_values=-1).reshape(-1, size)
    goes = np.zeros(groups.shape, bool)
    if count:
        np.put_along_axis(goes, np.argpartition(groups, count - 1, axis=1)[:, :count], True, axis=1)
    return goes.reshape(rows, -1)[:, :columns]


def _lowest_blocks(scores: Sequence[np.ndarray], rule: Rule) -> list[np.ndarray]:
    shapes = [(1, matrix.shape[1]) if rule.kind == "channels" else rule.shape for matrix in scores]
    means = [block_means(matrix, shape) for matrix, shape in zip(scores, shapes, strict=True)]
    if len(means) > 1:
        means = [_sparing(matrix, math.ceil(_LEAST_SHARE * (1 - rule.sparsity) * matrix.size)) for matrix in means]
    flat = np.concatenate([matrix.ravel() for matrix in means])
    if rule.kind == "channels":  # layers differ in the length of their rows, so count weights and not rows
        order = np.argsort(flat, kind="stable")
        gone = np.cumsum(np.concatenate([np.full(len(matrix), matrix.shape[1]) for matrix in scores])[order])
        count = int(np.abs(np.append(0, gone) - rule.sparsity * gone[-1]).argmin())
    else:
        count = round(rule.sparsity * flat.size)
    parts = np.split(_lowest(flat, count), np.cumsum([matrix.size for matrix in means])[:-1])
    return [
        _spread(part.reshape(mean.shape), shape, matrix.shape)
        for part, mean, shape, matrix in zip(parts, means, shapes, scores, strict=True)
    ]


def _sparing(scores: np.ndarray, count: int) -> np.ndarray:
    """A copy whose highest scores are beyond any others."""
    spared = scores.flatten()
    spared[np.argpartition(spared, -count)[-count:]] = np.inf
    return spared.reshape(scores.shape)


def _lowest(values: np.ndarray, count: int) -> np.ndarray:
    """True for exactly `count` values, even among equals."""
    if not count:
        return np.zeros(values.shape, bool)
    threshold = np.partition(values, count - 1)[count - 1]
    goes = values < threshold
    tied = np.flatnonzero(values == threshold)
    goes[np.random.default_rng(0).permutation(tied)[: count - np.count_nonzero(goes)]] = True
    return goes


def block_means(scores: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    for axis, side in enumerate(shape):
        if side > 1:
            starts = np.arange(0, scores.shape[axis], side)
            lengths = np.diff(starts, append=scores.shape[axis]).astype(np.float32)
            scores = np.add.reduceat(scores, starts, axis) / np.expand_dims(lengths, 1 - axis)
    return scores


def _spread(blocks: np.ndarray, shape: tuple[int, int], size: tuple[int, ...]) -> np.ndarray:
    for axis, side in enumerate(shape):
        if side > 1:
            blocks = blocks.take(np.arange(size[axis]) // side, axis)
    return blocks
