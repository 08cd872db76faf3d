"""Layer after layer, find the sparse weights that best turn the pruned model's inputs into the original's outputs.

Fitting to the original lets each layer undo some of the error of those before it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparsec import progress
from sparsec.frontend.onnx.source import Source
from sparsec.tools.pruning.grids import Grid, choose_grid, weight_levels, weight_steps
from sparsec.tools.pruning.ordering import block_order, in_order, suits_ordering
from sparsec.tools.pruning.patterns import Rule
from sparsec.tools.pruning.rows import Sample, rows_by_group, sample_rows
from sparsec.tools.pruning.sites import Site, families, shifted_bias
from sparsec.tools.pruning.solver import Problem, Solver
from sparsec.tools.pruning.walk import Check, Piece, Walk
from sparsec.verify.reference import Feeds

_MOST_BYTES = 2e9  # of the values that are held between layers
_HELD_AT_ONCE = 4  # values as large as the largest: a layer's input and a residual, in two models


@dataclass(frozen=True, eq=False)
class Target:
    """What a layer is to become."""

    rule: Rule  # for the part that is kept
    int8: bool = False
    outputs: np.ndarray | None = None  # which are kept; None for all
    inputs: np.ndarray | None = None
    importance: np.ndarray | None = None  # of each output
    reorders: bool = False  # whether the input channels may change places


@dataclass(frozen=True)
class Fitted:
    tensors: dict[str, np.ndarray]
    grids: dict[Site, Grid]
    orders: dict[Site, np.ndarray]  # that the kept input channels must be put in, for the zeros to form blocks


def refit_layers(
    source: Source,
    targets: Mapping[Site, Target],
    batches: Sequence[Feeds],
    emphasis: Mapping[str, Sequence[np.ndarray]] | None = None,
    check: Check = lambda: None,
) -> Fitted:
    """`emphasis` tells, by a layer's input, how much each row of each batch matters."""
    fitted = Fitted({}, {}, {})
    original, pruned = Walk(source, batches, check), Walk(source, batches, check)
    groups = families(targets)
    for done, family in enumerate(groups):
        progress.report("refitting", done, len(groups))
        activation = family[0].weight.activation
        residuals = [site.residual for site in family if site.residual and len(family) == 1]
        for walk in (original, pruned):
            walk.reach([activation, *residuals])
        widest = max(site.shape(source)[0] for site in family)
        sample = sample_rows(family[0], pruned.values, batches, widest, (emphasis or {}).get(activation))
        own = {site: targets[site] for site in family}
        _refit_family(source, own, sample, original.values, pruned.values, check, fitted)
        pruned.source = replace(source, constants={**source.constants, **fitted.tensors})
    return fitted


def shared_grid(grids: Mapping[Site, Grid], site: Site) -> Grid | None:
    """That of another convolution which reads the same image."""
    same = (grid for other, grid in grids.items() if other.weight.activation == site.weight.activation)
    return next(same, None) if site.shares_image else None


def on_grid(solver: Solver, weight: np.ndarray, units: np.ndarray) -> np.ndarray:
    """For a weight in the solver's units, which are these, for each input, times those that it is stored in."""
    return solver.rounded(weight, weight_steps(weight / units), units, weight_levels(weight))


def within_memory(source: Source, sites: Sequence[Site], batches: Sequence[Feeds]) -> list[Feeds]:
    """As many of the batches, evenly spaced, as `refit_layers` can hold."""
    size = [sum(value.size for value in feeds.values()) for feeds in batches]
    names = [site.weight.activation for site in sites if site.weight.activation not in batches[0]]
    values = Piece(source, batches[0], names).run(batches[0]) if names else batches[0]
    needed = _HELD_AT_ONCE * max(value.nbytes for value in values.values()) * sum(size) / max(size[0], 1)
    count = min(max(int(len(batches) * _MOST_BYTES / max(needed, 1)), 1), len(batches))
    return [batches[at * len(batches) // count] for at in range(count)]


def _refit_family(
    source: Source,
    targets: Mapping[Site, Target],
    sample: Sample,
    original: Sequence[Feeds],
    pruned: Sequence[Feeds],
    check: Check,
    fitted: Fitted,
) -> None:
    rows, drift = sample.inputs(pruned), sample.inputs(original)
    drift -= rows
    matrices = {site: site.weight.matrix(source) for site in targets}
    if rounded := [site for site, target in targets.items() if target.int8]:
        kept = [_kept_part(matrices[site], targets[site]) for site in rounded]
        importances = [_importance(targets[site], len(matrices[site])) for site in rounded]
        channels = pruned[0][sample.site.weight.activation].shape[sample.site.weight.feature_axis]
        grid = (
            shared_grid(fitted.grids, sample.site)
            or choose_grid(rows, channels, kept, importances, sample.site.shares_image)[0]
        )
        fitted.grids.update(dict.fromkeys(rounded, grid))
    groups, centred = sample.site.weight.groups, all(site.bias for site in targets)
    parts: dict[Site, list[tuple[np.ndarray, np.ndarray]]] = {site: [] for site in targets}
    missing = {site: _residual_drift(site, sample, original, pruned, len(matrices[site])) for site in targets}
    pairs = zip(rows_by_group(sample.site, rows), rows_by_group(sample.site, drift), strict=True)
    for group, (own_rows, own_drift) in enumerate(pairs):
        problem = Problem(own_rows, sample.weights, centred)
        solver = Solver(problem.gram, check)
        for site, target in targets.items():
            lacking = own_drift @ (matrix := np.split(matrices[site], groups)[group]).T
            if len(targets) == 1 and (residual := missing[site]) is not None:
                lacking += np.split(residual, groups, axis=1)[group]
            if target.importance is not None:
                target = replace(target, importance=np.split(target.importance, groups)[group])
            weight = _fit(site, problem, solver, matrix, lacking, target, fitted)
            parts[site].append((weight, (matrix - weight) @ problem.mean + centred * (sample.weights @ lacking)))
    for site, found in parts.items():
        weight, shift = map(np.concatenate, zip(*found, strict=True))
        fitted.tensors[site.weight.view.tensor] = site.tensor_from(source, weight)
        fitted.tensors.update(shifted_bias(source, site, shift))


def _fit(
    site: Site,
    problem: Problem,
    solver: Solver,
    matrix: np.ndarray,
    lacking: np.ndarray,
    target: Target,
    fitted: Fitted,
) -> np.ndarray:
    outputs = slice(None) if target.outputs is None else target.outputs
    inputs = slice(None) if target.inputs is None else target.inputs
    if target.inputs is not None:
        solver = Solver(problem.gram[np.ix_(target.inputs, target.inputs)], solver.check)
    start, scale = np.ascontiguousarray(matrix[outputs] * problem.scale), problem.scale[inputs]
    pull = problem.pull(start, lacking[:, outputs])[:, inputs]
    importance = None if target.importance is None else target.importance[outputs]
    start, rule = start[:, inputs], target.rule
    if target.reorders and suits_ordering(rule):
        scores = np.square(start) * _importance(target, len(matrix))[outputs, None]
        fitted.orders[site] = block_order(scores, site.taps, rule)
        rule = in_order(rule, fitted.orders[site], site.taps)
    weight = solver.fit(start, pull, rule, importance)
    if grid := fitted.grids.get(site):
        weight = on_grid(solver, weight, scale / grid.columns(matrix.shape[1])[inputs])
    whole = np.zeros(matrix.shape, np.float32)
    whole[np.ix_(np.arange(len(matrix))[outputs], np.arange(matrix.shape[1])[inputs])] = weight / scale
    return whole


def _residual_drift(
    site: Site, sample: Sample, original: Sequence[Feeds], pruned: Sequence[Feeds], count: int
) -> np.ndarray | None:
    if site.residual not in pruned[0]:
        return None
    before, after = (sample.residuals(site, values, count) for values in (original, pruned))
    return None if before is None or after is None else before - after


def _kept_part(matrix: np.ndarray, target: Target) -> np.ndarray:
    return matrix if target.inputs is None else matrix * target.inputs


def _importance(target: Target, count: int) -> np.ndarray:
    importance = np.ones(count, np.float32) if target.importance is None else target.importance
    return importance if target.outputs is None else importance * target.outputs
