"""Measure, for each layer, the harm of each way to make it cheaper. Harm is divergence of the model's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from sparsec import progress
from sparsec.tools.compression.network import Network
from sparsec.tools.compression.units import Units
from sparsec.tools.pruning.grids import choose_grid
from sparsec.tools.pruning.ordering import block_order, in_order, suits_ordering
from sparsec.tools.pruning.patterns import Rule, block_means, parse_rule
from sparsec.tools.pruning.rows import sample_rows
from sparsec.tools.pruning.sites import Site, families
from sparsec.tools.pruning.solver import Problem, Solver, inverted
from sparsec.tools.pruning.walk import Check, Walk
from sparsec.verify.reference import Feeds

_DENSITIES = (0.85, 0.72, 0.6, 0.5, 0.41, 0.33, 0.26, 0.2, 0.15, 0.11, 0.08, 0.055, 0.035, 0.02)  # of what is left
_SAMPLED_OUTPUTS, _STEPS_FOR_A_RUNG = 48, 2
_REMOVAL_CAUTION = 3.0  # a whole unit does more harm than so much error spread over all of them
_FULL = 0.95  # of the blocks; with fewer, the present order already suits them
_UNIT_RUNGS, _UNIT_MULTIPLE = 20, 16


@dataclass(frozen=True)
class Sensitivity:
    """A layer's harm is the mean square error of each output, over the emphasised rows, times its importance."""

    importance: Mapping[Site, np.ndarray]
    emphasis: Mapping[str, Sequence[np.ndarray]] = field(default_factory=dict)  # by a layer's input, for each batch


@dataclass(frozen=True)
class Ladder:
    """One pattern at falling densities."""

    pattern: str
    densities: np.ndarray
    harms: np.ndarray
    # For a side whose units can go, as [rung, feature]: each one's share of the non-zeros, and of the harm.
    shares: Mapping[str, tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Removal:
    order: np.ndarray  # of the units, the first to go first
    counts: np.ndarray  # that go, from none
    harms: np.ndarray

    def kept(self, rung: int) -> np.ndarray:
        return np.argsort(self.order) >= self.counts[rung]


@dataclass(frozen=True)
class Survey:
    sensitivity: Sensitivity
    ladders: dict[Site, list[Ladder]]
    rounding: dict[Site, float]  # the harm of int8
    removals: dict[Units, Removal]


def survey(
    network: Network,
    all_units: Sequence[Units],
    batches: Sequence[Feeds],
    sensitivity: Sensitivity,
    patterns: Sequence[str],
    check: Check,
) -> Survey:
    source, found = network.source, Survey(sensitivity, {}, {}, {})
    read = {units.consumer: units for units in all_units}
    made = {site for units in all_units for site in units.producers}
    walk, groups = Walk(source, batches, check), families(network.sites)
    for done, family in enumerate(groups):
        progress.report("measuring the layers", done, len(groups))
        weight, matrices = family[0].weight, [site.weight.matrix(source) for site in family]
        walk.reach([weight.activation])
        sample = sample_rows(family[0], walk.values, batches, 1, sensitivity.emphasis.get(weight.activation))
        rows, importances = sample.inputs(walk.values), [sensitivity.importance[site] for site in family]
        channels = walk.values[0][weight.activation].shape[weight.feature_axis]
        found.rounding.update(
            zip(family, choose_grid(rows, channels, matrices, importances, family[0].shares_image)[1], strict=True)
        )
        rows = rows.reshape(len(rows), family[0].taps, weight.groups, -1).swapaxes(1, 2)  # the groups count as alike
        weights = np.repeat(sample.weights, weight.groups) / weight.groups
        problem, unseen = _split(rows.reshape(len(weights), -1), weights, all(site.bias for site in family))
        solver = Solver(problem.gram, check)
        for site, matrix, importance in zip(family, matrices, importances, strict=True):
            scaled = np.ascontiguousarray(matrix * problem.scale)
            sides = [side for side, has_units in (("outputs", site in made), ("inputs", site in read)) if has_units]
            taps = site.taps if site in read and read[site].size == 1 else None
            found.ladders[site] = [
                _ladder(problem, unseen, solver, scaled, importance, each, sides, taps) for each in patterns
            ]
            if units := read.get(site):
                trust = max(1 - 0.7 * scaled.shape[1] / len(weights), 0.1)  # few rows flatter a fit
                weighted = scaled * np.sqrt(importance)[:, None]
                found.removals[units] = _removal(problem.gram, unseen, weighted, units, trust, check)
    return found


def rule_for(pattern: str, density: float) -> Rule:
    return parse_rule(pattern, None if ":" in pattern else float(np.clip(1 - density, 0, 0.999)))


def _split(rows: np.ndarray, weights: np.ndarray, centred: bool) -> tuple[Problem, np.ndarray]:
    """With the rows of other examples, in its units. They show what a fit to few examples does to the rest."""
    held = np.arange(len(rows)) * 16 // len(rows) % 4 == 2 if len(rows) >= 16 else np.ones(len(rows), bool)
    fitted = held if held.all() else ~held
    problem = Problem(rows[fitted], weights[fitted] / weights[fitted].sum(), centred)
    return problem, (rows[held] - problem.mean) / problem.scale * np.sqrt(weights[held] / weights[held].sum())[:, None]


def _ladder(
    problem: Problem,
    unseen: np.ndarray,
    solver: Solver,
    weight: np.ndarray,
    importance: np.ndarray,
    pattern: str,
    sides: Sequence[str],
    taps: int | None,
) -> Ladder:
    """A sample of the outputs is really pruned and refitted, rung after rung. With `taps`, inputs may change places."""
    shape = (1, 1) if ":" in pattern else rule_for(pattern, 1).shape
    scores = np.square(weight) * importance[:, None]
    blocks = block_means(scores, shape)
    bands = np.argsort(blocks.sum(axis=1))
    count = min(max(_SAMPLED_OUTPUTS // shape[0], 2), len(bands))
    bands = np.sort(bands[((np.arange(count) + 0.5) * len(bands) / count).astype(int)])
    rows = (bands[:, None] * shape[0] + np.arange(shape[0])).ravel()
    rows = rows[rows < len(weight)]
    start, weights = weight[rows], importance[rows]
    if ":" in pattern:
        densities, steps = np.array([1 - rule_for(pattern, 1).sparsity]), 3 * _STEPS_FOR_A_RUNG
    else:
        densities, steps = np.array(_DENSITIES), _STEPS_FOR_A_RUNG
    filled = 1.0 if ":" in pattern else float(np.mean(block_means(start != 0, shape) > 0))
    rules = [rule_for(pattern, filled * density) for density in densities for _ in range(steps)]
    if taps and suits_ordering(rules[-1]) and filled > _FULL:
        order = block_order(scores, taps, rule_for(pattern, 0.5))
        rules = [in_order(rule, order, taps) for rule in rules]
    path = solver.path(start, problem.pull(start), rules, weights, steps)
    errors = (np.maximum(problem.errors(new - start), np.square((new - start) @ unseen.T).sum(axis=1)) for new in path)
    harms = np.array([each @ weights for each in errors]) * scores.sum() / (scores[rows].sum() + 1e-30)
    if ":" not in pattern:  # the first rung is the layer as it is
        densities, harms = np.append(1, densities) * np.mean(blocks > 0), np.append(0, harms)
    shares = _shares(blocks, densities, shape, weight.shape, sides)
    return Ladder(pattern, densities, np.maximum.accumulate(harms), shares)


def _shares(
    blocks: np.ndarray, densities: np.ndarray, shape: tuple[int, int], size: tuple[int, ...], sides: Sequence[str]
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    if not sides:
        return {}
    limits = np.quantile(blocks.ravel()[:: blocks.size // 50_000 | 1], np.clip(1 - densities, 0, 1)).astype(np.float32)
    rungs = np.zeros(blocks.shape, np.uint8)  # how many of them keep the block
    for limit in limits:
        rungs += blocks > limit
    shares = {}
    for side in sides:
        axis, bins = int(side == "inputs"), len(limits) + 1
        keys = (np.expand_dims(np.arange(blocks.shape[axis]) * bins, 1 - axis) + rungs).ravel()
        counts, sums = (
            np.bincount(keys, each, blocks.shape[axis] * bins).reshape(-1, bins).T for each in (None, blocks.ravel())
        )
        tables = counts[::-1].cumsum(axis=0)[-2::-1], sums.cumsum(axis=0)[:-1]
        kept, lost = (np.repeat(table, shape[axis], axis=1)[:, : size[axis]] + 1e-30 for table in tables)
        shares[side] = kept / kept.sum(axis=1, keepdims=True), lost / lost.sum(axis=1, keepdims=True)
    return shares


def _removal(
    gram: np.ndarray, unseen: np.ndarray, weight: np.ndarray, units: Units, trust: float, check: Check
) -> Removal:
    """The units that the others can best stand in for go first, a few at a time, as in Optimal Brain Surgeon."""
    columns: np.ndarray = np.arange(len(gram)).reshape(units.consumer.taps, -1, units.size).swapaxes(0, 1)
    columns = columns.reshape(len(columns), -1)
    total, multiple = len(columns), _UNIT_MULTIPLE if units.size == 1 else 1
    step = multiple * max(total // (_UNIT_RUNGS * multiple), 1)
    gains, power = np.square(weight).sum(axis=0), np.square(unseen).sum(axis=0)
    plain, surprise = (each[columns].sum(axis=1) for each in (gains, gains * np.maximum(power - 1, 0)))
    standing_in = trust * float(np.mean(weight != 0)) ** 0.5  # only weights that are not zero can
    inverse, alive = inverted(gram), np.arange(total)
    order, counts, harms = [], [0], [0.0]
    while len(alive) > multiple:
        check()
        own = weight.T[columns]  # [unit, column, output]
        solved = np.linalg.solve(inverse[columns[:, :, None], columns[:, None, :]], own @ own.swapaxes(1, 2))
        saliency = standing_in * np.einsum("uii->u", solved) + (1 - standing_in) * plain[alive]
        left = max((len(alive) - min(step, max(len(alive) // 3, 1))) // multiple, 1) * multiple
        going, staying = np.split(np.argsort(saliency), [len(alive) - left])
        gone, kept = columns[going].ravel(), columns[staying].ravel()
        block, across = inverted(inverse[np.ix_(gone, gone)]), inverse[gone].take(kept, axis=1)
        moved = weight[:, gone] @ block
        harm = standing_in * float(np.sum(moved * weight[:, gone])) + (1 - standing_in) * plain[alive[going]].sum()
        weight = weight.take(kept, axis=1) - moved @ across
        inverse = inverse[kept].take(kept, axis=1) - across.T @ (block @ across)
        order += alive[going].tolist()
        counts.append(len(order))
        harms.append(harms[-1] + harm + surprise[alive[going]].sum())
        alive, columns = alive[staying], np.arange(len(kept)).reshape(left, -1)
    return Removal(np.array(order + alive.tolist()), np.array(counts), _REMOVAL_CAUTION * np.array(harms))
