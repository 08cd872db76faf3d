"""How much each layer's outputs and rows matter, from the gradients of the model's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from sparsec.tools.compression.survey import Sensitivity
from sparsec.tools.pruning.sites import Site, families

_FLOOR = 0.05  # beside the mean, of an output's importance and of a row's emphasis
_POWERS, _EVEN_ENOUGH = (0.5, 0.375, 0.25), 0.3  # of the squared gradient; the share of the rows that then count
_COHERENCE, _LEAST_COHERENCE = 0.5, 0.1  # a power, since a layer's errors are only partly like its outputs


@dataclass
class Gradients:
    """Of one layer's result, summed over batches."""

    halves: list[Any] = field(default_factory=lambda: [0.0, 0.0])  # each output's squares, from alternate batches
    rows: list[np.ndarray] = field(default_factory=list)
    together: float = 0.0
    apart: float = 0.0

    def add(self, result: Tensor, gradient: Tensor, examples: int) -> None:
        """Both are [rows, outputs]."""
        squares = gradient.square()
        rows = squares.sum(1)
        weights = rows.sqrt() / (rows.sqrt().sum() + 1e-30)
        varying = result - weights @ result
        self.halves[len(self.rows) % 2] += squares.sum(0).cpu().numpy()
        self.rows.append(rows.cpu().numpy())
        effects = (gradient * varying).reshape(len(rows) if len(rows) % examples else examples, -1, result.shape[1])
        self.together += float(effects.sum(1).square().sum())
        self.apart += float(squares.sum(0) @ (weights @ varying.square()))

    @property
    def importance(self) -> np.ndarray:
        """Errors that are alike all over an example, as attention's are, add up where those of single rows cancel."""
        coherence = max(self.together / self.apart, _LEAST_COHERENCE) ** _COHERENCE if self.apart else 1.0
        squares, trust = np.add(*self.halves), 1 - _FLOOR
        if len(self.rows) > 1 and all(half.std() > 0 for half in self.halves):
            # An output that only these examples happen to need is no more important than the others.
            trust *= max(np.corrcoef(self.halves)[0, 1], 0)
        return coherence * (trust * squares + (1 - trust) * squares.mean())


def sensitivity_from(gradients: Mapping[Site, Gradients], count: int) -> Sensitivity:
    """`count` is of the rows that the divergence is a mean over."""
    importance = {site: (each.importance / count + 1e-20).astype(np.float32) for site, each in gradients.items()}
    groups = families(gradients)
    names = [family[0].weight.activation for family in groups]
    emphasis = {
        name: _emphasis([gradients[site].rows for site in family])
        for name, family in zip(names, groups, strict=True)
        if names.count(name) == 1
    }
    return Sensitivity(importance, emphasis)


def _emphasis(layers: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """A few rows have most of the gradient, but which ones is partly chance, so a root is taken."""
    squares = [np.sum(batch, axis=0) for batch in zip(*layers, strict=True)]
    for power in _POWERS:
        roots = [each**power for each in squares]
        every = np.concatenate(roots).astype(np.float64)
        if every.sum() ** 2 >= _EVEN_ENOUGH * np.count_nonzero(every) * (every @ every):
            break
    mean = float(every.mean())
    return [(root + _FLOOR * mean) / mean if mean else root + 1 for root in roots]
