"""Least squares under a pattern of zeros, by the alternating direction method of multipliers (ADMM)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from sparsec.tools.pruning.patterns import Rule, choose_zeros

_STEPS = 18
_DAMPING, _PENALTY = 0.02, 0.3  # beside a Gram matrix with ones on its diagonal
_QUIETEST = 0.04  # an input that hardly varies would otherwise get a huge weight
_BLOCK = 64


class Problem:
    """A layer's weighted input rows. All that it takes and gives is in units that make each input's spread 1."""

    def __init__(self, rows: np.ndarray, weights: np.ndarray, centred: bool) -> None:
        """Takes `rows` over. They are centred for a layer whose bias can take the mean."""
        self.mean = weights @ rows if centred else np.zeros(rows.shape[1], np.float32)
        self._roots = np.sqrt(weights)[:, None]
        rows -= self.mean
        rows *= self._roots
        spread = np.sqrt(np.einsum("ij,ij->j", rows, rows))
        sizes = np.abs(self.mean) + np.hypot(spread, self.mean).mean()
        self.scale = np.maximum(spread, _QUIETEST * sizes + 1e-12)
        rows /= self.scale
        self._rows = rows
        self.damping = _DAMPING + 0.1 * min(rows.shape[1] / len(rows), 5)  # few rows are fitted too well
        self.gram = rows.T @ rows
        self.gram[np.diag_indices_from(self.gram)] += self.damping

    def pull(self, weight: np.ndarray, missing: np.ndarray | None = None) -> np.ndarray:
        """The right-hand side, for the outputs that `weight` gives plus `missing`, which is [rows, outputs]."""
        pull = weight @ self.gram
        return pull if missing is None else pull + (missing * self._roots).T @ self._rows

    def errors(self, change: np.ndarray) -> np.ndarray:
        """The mean square that a change of the weight puts on each output."""
        return np.einsum("ij,ij->i", change @ self.gram, change)


class Solver:
    def __init__(self, gram: np.ndarray, check: Callable[[], None] = lambda: None) -> None:
        self.gram, self.check = gram, check

    @cached_property
    def _inverse(self) -> np.ndarray:
        return inverted(self.gram, _PENALTY)

    def fit(
        self, start: np.ndarray, pull: np.ndarray, rule: Rule, importance: np.ndarray | None = None, steps: int = _STEPS
    ) -> np.ndarray:
        """The mask tightens, then may still change for a while, and then holds. `importance` is of each output."""
        if not rule.sparsity:
            return self.polish(start, pull, np.ones(start.shape, bool), steps // 3)
        first = min(float(np.mean(start == 0)), rule.sparsity)
        ramp = 1 - np.linspace(1, 0, max(2 * steps // 3, 2))[1:] ** 2
        rules = [replace(rule, sparsity=first + (rule.sparsity - first) * done) for done in ramp[:-1]]
        if rule.kind == "groups":
            rules = [Rule("block", each.sparsity * 0.8) for each in rules[: len(rules) // 2]]
        *_, weight = self.path(start, pull, [*rules, *[rule] * (steps - len(rules))], importance, every=steps)
        return self.polish(weight, pull, weight != 0, max(steps // 4, 2))

    def path(
        self, start: np.ndarray, pull: np.ndarray, rules: Sequence[Rule], importance: np.ndarray | None, every: int
    ) -> Iterator[np.ndarray]:
        """One step for each rule. Yields the sparse weight after every so many."""
        free, guess = pull @ self._inverse, start
        for step, rule in enumerate(rules, 1):
            self.check()
            scores = np.square(guess)
            if importance is not None:
                scores *= importance[:, None]
            dual = guess * choose_zeros([scores], rule)[0]
            sparse = guess - dual
            if step % every == 0:
                yield sparse
            if step < len(rules):
                guess = np.subtract(sparse, dual, out=scores) @ self._inverse
                guess *= _PENALTY
                guess += free
                guess += dual

    def polish(self, weight: np.ndarray, pull: np.ndarray, kept: np.ndarray, steps: int) -> np.ndarray:
        """Conjugate gradients on the kept weights of each output."""
        weight, residual = weight.copy(), (pull - weight @ self.gram) * kept
        direction, size = residual.copy(), _dots(residual, residual)
        for _ in range(steps):
            self.check()
            bent = direction @ self.gram
            bent *= kept
            length = size / (_dots(direction, bent) + 1e-30)
            weight += length * direction
            residual -= length * bent
            size, before = _dots(residual, residual), size
            direction *= size / (before + 1e-30)
            direction += residual
        return weight

    def rounded(self, weight: np.ndarray, row_steps: np.ndarray, column_steps: np.ndarray, most: int) -> np.ndarray:
        """The nearest of ±`most` levels, input by input, each making up for the errors so far. Zeros stay."""
        result, pushed = weight.T.copy(), np.zeros(weight.shape[::-1], np.float32)
        for start in range(0, len(result), _BLOCK):
            self.check()
            end = min(start + _BLOCK, len(result))
            changes = np.zeros((end - start, len(weight)), np.float32)
            for at in range(start, end):
                step, old = row_steps * column_steps[at], result[at]
                aim = old - (pushed[at] + self.gram[at, start:end] @ changes) / self.gram[at, at]
                aim = np.where(np.abs(old) > (most - 0.01) * step, old, aim)  # the largest fixes its row's grid
                new = np.clip(np.rint(aim / step), -most, most) * step * (old != 0)
                changes[at - start], result[at] = new - old, new
            pushed[end:] += self.gram[end:, start:end] @ changes
        return result.T


def inverted(gram: np.ndarray, added: float = 0.0) -> np.ndarray:
    """Of a positive definite matrix with `added` on its diagonal."""
    matrix = gram.copy()
    matrix[np.diag_indices_from(matrix)] += added
    factor, _ = lapack.spotrf(matrix.T, overwrite_a=True)
    upper, _ = lapack.spotri(factor, overwrite_c=True)
    return upper + np.triu(upper, 1).T


def _dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", left, right)[:, None]
