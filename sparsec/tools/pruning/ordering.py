"""An order of a layer's input channels in which those that share a block are needed by the same outputs."""

from dataclasses import replace

import numpy as np

from sparsec.tools.pruning.patterns import Rule, choose_zeros

_MOST_COMPARED = 1024  # outputs and taps


def suits_ordering(rule: Rule) -> bool:
    """Not blocks of several outputs: the layer before may have those too, and would lose them."""
    return rule.kind == "block" and rule.shape[0] == 1 < rule.shape[1] and rule.sparsity > 0


def block_order(scores: np.ndarray, taps: int, rule: Rule) -> np.ndarray:
    """For scores of [outputs, taps × channels]. It is the present order unless another loses less under the rule."""
    present, width = np.arange(scores.shape[1] // taps), rule.shape[1]
    needs = scores.reshape(-1, len(present))
    needs = np.sqrt(needs[np.argsort(-needs.sum(axis=1))[:_MOST_COMPARED]])
    sizes = np.square(needs).sum(axis=0)
    distances, free, order = sizes - 2 * needs.T @ needs, np.ones(len(present), bool), []
    for strongest in np.argsort(-sizes):
        if free[strongest]:
            free[strongest] = False
            others = np.flatnonzero(free)
            nearest = others[np.argsort(distances[strongest, others])[: width - 1]]
            free[nearest] = False
            order += [strongest, *nearest]

    def lost(order: np.ndarray) -> float:
        return float(scores[choose_zeros([scores], in_order(rule, order, taps))[0]].sum())

    return min(present, np.array(order), key=lost)


def in_order(rule: Rule, order: np.ndarray, taps: int) -> Rule:
    return replace(rule, columns=(np.arange(taps)[:, None] * len(order) + order).ravel())
