"""Choose every layer's units, pattern, density and number type together: the least time for a given harm."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sparsec.tools.compression.network import Network
from sparsec.tools.compression.prices import Prices
from sparsec.tools.compression.survey import Ladder, Survey, rule_for
from sparsec.tools.compression.units import Units
from sparsec.tools.pruning.refit import Target
from sparsec.tools.pruning.sites import Site

_LEAST_GAIN = 0.93  # zeros that save less of a layer's time than this are within the cost model's error
_WORST_BARGAIN = 0.4  # the time that spare harm must buy, beside what the rest bought


@dataclass(frozen=True)
class Choice:
    pattern: str
    int8: bool
    seconds: float
    harm: float


@dataclass(frozen=True)
class Allocation:
    targets: dict[Site, Target]
    choices: dict[Site, Choice]
    kept: dict[Units, np.ndarray]
    seconds: float
    pruning_harm: float  # as surveyed, before any of it is recovered
    rounding_harm: float  # of the layers that were not yet rounded


@dataclass(frozen=True)
class _Table:
    """A layer's options, as [rung of its input units, rung of its output units, option]."""

    labels: list[tuple[str, bool]]  # the pattern, and whether in int8
    seconds: np.ndarray
    harms: np.ndarray
    densities: np.ndarray  # of the part that is kept
    rounding: np.ndarray  # [option]


class Allocator:
    def __init__(self, network: Network, survey: Survey, prices: Prices) -> None:
        self._network, self._survey, self._prices = network, survey, prices
        self._reads = {units.consumer: units for units in survey.removals}
        self._makes = {site: units for units in survey.removals for site in units.producers}
        self._tables = {site: self._table(site) for site in network.sites}

    @property
    def unpruned_seconds(self) -> float:
        """With nothing more pruned, and each layer in its faster number type."""
        layers = sum(table.seconds[0, 0][table.harms[0, 0] == 0].min() for table in self._tables.values())
        return float(layers + sum(self._unit_seconds(units)[0] for units in self._survey.removals))

    def within(self, harm: float, remaining: float, least_seconds: float = 0.0) -> Allocation:
        """`remaining` is the share of the harm of pruning that refitting and distilling are expected to leave."""
        low, high = -12.0, 14.0  # the logarithm of what a second is worth in harm
        for _ in range(22):
            middle = (low + high) / 2
            seconds, pruning, rounding = self._totals(*self._solve(10**middle, remaining))
            fits = remaining * pruning + rounding <= harm and seconds >= least_seconds
            low, high = (middle, high) if fits else (low, middle)
        rungs, options = self._solve(10**low, remaining)
        for _ in options:  # a price only finds the corners of the trade, which may leave much of the harm unspent
            seconds, pruning, rounding = self._totals(rungs, options)
            spare = harm - remaining * pruning - rounding, seconds - least_seconds
            moves = {site: self._best_move(site, rungs, now, remaining, *spare) for site, now in options.items()}
            site = max(moves, key=lambda site: moves[site][0])
            if moves[site][0] * 10**low < _WORST_BARGAIN:
                break
            options[site] = moves[site][1]
        return self._allocation(rungs, options)

    def _best_move(
        self, site: Site, rungs: Mapping[Units, int], now: int, remaining: float, harm: float, seconds: float
    ) -> tuple[float, int]:
        """Of the options that add at most this harm and save at most this time: the best ratio of those, and which."""
        table, place = self._tables[site], self._place(site, rungs)
        harms = remaining * table.harms[place] + table.rounding
        added, saved = harms - harms[now], table.seconds[place][now] - table.seconds[place]
        ratios = np.where((added > 0) & (added <= harm) & (saved > 0) & (saved <= seconds), saved / (added + 1e-30), 0)
        return float(ratios.max()), int(ratios.argmax())

    def _solve(self, price: float, remaining: float) -> tuple[dict[Units, int], dict[Site, int]]:
        costs = {site: price * t.seconds + remaining * t.harms + t.rounding for site, t in self._tables.items()}
        least = {site: cost.min(axis=2) for site, cost in costs.items()}
        rungs = dict.fromkeys(self._survey.removals, 0)
        for _ in range(2):  # a convolution may have units on both sides
            for units, removal in self._survey.removals.items():
                cost = remaining * removal.harms + price * self._unit_seconds(units)
                cost = cost + least[units.consumer][:, self._place(units.consumer, rungs)[1]]
                cost = cost + sum(least[site][self._place(site, rungs)[0]] for site in units.producers)
                rungs[units] = int(cost.argmin())
        return rungs, {site: int(cost[self._place(site, rungs)].argmin()) for site, cost in costs.items()}

    def _place(self, site: Site, rungs: Mapping[Units, int]) -> tuple[int, int]:
        read, made = self._reads.get(site), self._makes.get(site)
        return rungs[read] if read else 0, rungs[made] if made else 0

    def _unit_seconds(self, units: Units) -> np.ndarray:
        removal = self._survey.removals[units]
        return (len(removal.order) - removal.counts) * self._prices.unit_seconds(units)

    def _totals(self, rungs: Mapping[Units, int], options: Mapping[Site, int]) -> tuple[float, float, float]:
        seconds = sum(self._unit_seconds(units)[rung] for units, rung in rungs.items())
        pruning, rounding = sum(self._survey.removals[units].harms[rung] for units, rung in rungs.items()), 0.0
        for site, option in options.items():
            table, place = self._tables[site], (*self._place(site, rungs), option)
            seconds, pruning = seconds + table.seconds[place], pruning + table.harms[place]
            rounding += 0.0 if site in self._network.grids else table.rounding[option]
        return float(seconds), float(pruning), float(rounding)

    def _allocation(self, rungs: Mapping[Units, int], options: Mapping[Site, int]) -> Allocation:
        kept = {units: self._survey.removals[units].kept(rung) for units, rung in rungs.items()}
        targets, choices = {}, {}
        for site, option in options.items():
            table, place = self._tables[site], (*self._place(site, rungs), option)
            (pattern, int8), read, made = table.labels[option], self._reads.get(site), self._makes.get(site)
            targets[site] = Target(
                rule_for(pattern, table.densities[place]),
                int8,
                made.outputs(kept[made]) if made and rungs[made] else None,
                read.inputs(kept[read]) if read and rungs[read] else None,
                self._survey.sensitivity.importance[site],
                bool(read and read.size == 1),
            )
            harm = table.harms[place] + (self._survey.removals[read].harms[rungs[read]] if read else 0)
            choices[site] = Choice(pattern, int8, float(table.seconds[place]), float(harm))
        return Allocation(targets, choices, kept, *self._totals(rungs, options))

    def _table(self, site: Site) -> _Table:
        shape, prices = site.shape(self._network.source), self._prices
        types = (False, True) if prices.has_int8 and self._network.can_round(site) else (False,)
        labels: list[tuple[str, bool]] = []
        parts = []
        for ladder in self._survey.ladders[site]:
            inputs, in_counts, in_harms = (each[:, None] for each in self._side(site, ladder, "inputs"))
            outputs, out_counts, out_harms = (each[None] for each in self._side(site, ladder, "outputs"))
            counts, size = in_counts * out_counts, inputs * outputs
            densities = np.minimum(ladder.densities * counts / size, 1)
            densities[:, :, ladder.densities > 0.999] = 1
            for int8 in types:
                seconds = prices.seconds(site, shape, ladder.pattern, int8, densities, outputs, inputs)
                dense = prices.seconds(site, shape, ladder.pattern, int8, np.ones(size.shape), outputs, inputs)
                harms = ladder.harms * in_harms * out_harms
                harms = np.where((seconds > _LEAST_GAIN * dense) & (harms > 0), 1e30, harms)
                rounding = np.full(len(ladder.harms), self._survey.rounding[site] * int8)
                labels += [(ladder.pattern, int8)] * len(rounding)
                parts.append((seconds, harms, densities, rounding))
        return _Table(labels, *(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))

    def _side(self, site: Site, ladder: Ladder, side: str) -> tuple[np.ndarray, ...]:
        """As [rung of the units, rung of the ladder], the shares that are left: of features, non-zeros and harm."""
        if not (units := (self._reads if side == "inputs" else self._makes).get(site)):
            return np.ones((1, 1)), np.ones((1, len(ladder.harms))), np.ones((1, len(ladder.harms)))
        removal, spread = self._survey.removals[units], units.inputs if side == "inputs" else units.outputs
        kept = np.array([spread(removal.kept(rung)) for rung in range(len(removal.counts))], np.float64)
        return kept.mean(axis=1, keepdims=True), *(kept @ shares.T for shares in ladder.shares[side])
