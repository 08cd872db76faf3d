"""The steps of a search, and its record: every attempt, and the fastest that holds the promise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sparsec import progress
from sparsec.frontend.onnx.source import Source
from sparsec.options import Options
from sparsec.tools.compression.allocation import Allocation, Allocator
from sparsec.tools.compression.clock import Clock
from sparsec.tools.compression.data import Data
from sparsec.tools.compression.explaining import explain, overall_sparsity
from sparsec.tools.compression.export import exported
from sparsec.tools.compression.judge import BATCH_SIZE, Judge, Verdict
from sparsec.tools.compression.memory import releasing
from sparsec.tools.compression.network import Network
from sparsec.tools.compression.prices import Prices
from sparsec.tools.compression.records import Attempt, CompressedLayer
from sparsec.tools.compression.rounding import rounded
from sparsec.tools.compression.steering import Steering
from sparsec.tools.compression.survey import Sensitivity, survey
from sparsec.tools.compression.units import Units, find_units, without_units
from sparsec.tools.output import drafting
from sparsec.tools.pruning.refit import refit_layers, within_memory
from sparsec.tools.pruning.writing import write_model
from sparsec.verify.reference import Feeds

_MOST_SAMPLED = 20_000  # tokens, or their like
_SAMPLE_TIME = 0.005  # the share of all the time that one run of the original over the sample may take
_ROUNDING_SAMPLE = 0.25  # of a usual one
_REHEARSING_TIME = 0.005
_ROWS_FOR_EACH_INPUT = 4  # with fewer, a layer fits its sample and little else: up to three times that is spent on them


@dataclass(frozen=True)
class Best:
    attempt: int
    seconds: float  # predicted
    layers: tuple[CompressedLayer, ...]
    source: Source


class Search:
    """`attempts` and `best` are valid at any moment. Each best model is written at once."""

    def __init__(self, dense: Network, data: Data, judge: Judge, keep: float, clock: Clock, output: Path) -> None:
        self.dense, self._data, self._judge, self.clock, self._output = dense, data, judge, clock, output
        self.steering = Steering(judge, keep)
        self.attempts: list[Attempt] = []
        self.best: Best | None = None
        self._saved: Best | None = None
        self.outputs = judge.outputs
        self._units: Sequence[Units] = ()
        self._random = np.random.default_rng(0)

    def start(self, usual: Feeds, options: Options) -> None:
        """With a model that is only rounded, so that there is soon a result."""
        dense, check = self.dense, self.clock.check
        if options.target == "cpu" and (sites := list(filter(dense.can_round, dense.sites))):
            self.attempt("rounded", rounded(dense, sites, self.sample(dense, _ROUNDING_SAMPLE), check))
        check()
        progress.report("finding neurons and heads")
        self._units = find_units(dense, self._data.joined(self._data.grouped(1)[-1]))
        self._prices = Prices(dense, usual, options, check)

    def save(self) -> None:
        if self.best and self.best is not self._saved:
            with drafting(self._output) as draft:
                write_model(self.best.source, draft, {})
            self._saved = self.best

    @releasing()
    def divergence_of(self, network: Network) -> float:
        return self._judge.divergence_of(exported(network))

    def sample(self, network: Network, factor: float = 1.0) -> list[Feeds]:
        """Other batches each time, as many as the time and the memory allow."""
        affordable = _SAMPLE_TIME * self.clock.seconds / self._judge.pace
        needed = _ROWS_FOR_EACH_INPUT * max(site.shape(network.source)[1] for site in network.sites)
        wanted = min(max(affordable * factor, min(needed, 3 * affordable) * min(factor, 1.5)), _MOST_SAMPLED * factor)
        order = self._random.permutation(len(self._data.examples))
        sizes = np.cumsum([self._data.examples[at].size for at in order])
        count = max(int(np.searchsorted(sizes, wanted)), 8, 2 * (self._data.batch or 1))
        part = replace(self._data, examples=[self._data.examples[at] for at in order[:count]])
        return within_memory(
            network.source, network.sites, part.batches(BATCH_SIZE) or self._data.batches(BATCH_SIZE)[:1]
        )

    @releasing()
    def allocator(self, network: Network, batches: Sequence[Feeds], sensitivity: Sensitivity) -> Allocator:
        surveyed = survey(network, self._units, batches, sensitivity, self._prices.patterns, self.clock.check)
        progress.report("choosing")
        return Allocator(network, surveyed, self._prices)

    @releasing()
    def refitted(
        self, network: Network, allocation: Allocation, batches: Sequence[Feeds], sensitivity: Sensitivity
    ) -> Network:
        fitted = refit_layers(network.source, allocation.targets, batches, sensitivity.emphasis, self.clock.check)
        kept = {
            units: np.flatnonzero(own)[fitted.orders.get(units.consumer, slice(None))]
            for units, own in allocation.kept.items()
        }
        return without_units(replace(network.with_tensors(fitted.tensors), grids=fitted.grids), kept)

    @releasing()
    def attempt(self, method: str, network: Network, allocation: Allocation | None = None) -> Verdict:
        start = self.clock.spent
        if method == "distilled" and network.grids:  # the nearest levels would undo its small steps
            sites = [site for site in network.sites if site in network.grids]
            network = rounded(network, sites, self.sample(network, _ROUNDING_SAMPLE), lambda: None)
        source = exported(network)
        verdict = self._judge.verdict(source)
        self.steering.learn(verdict, _REHEARSING_TIME * self.clock.seconds)
        accepted, seconds = self.steering.accepts(verdict), allocation.seconds if allocation else math.inf
        layers = explain(self.dense, network, self._units, allocation, self._prices if allocation else None)
        self.attempts.append(
            Attempt(
                method,
                overall_sparsity(layers),
                verdict.score,
                verdict.divergence,
                verdict.speedup,
                accepted,
                self.clock.spent,
            )
        )
        if accepted and (not self.best or seconds <= self.best.seconds):
            self.best = Best(len(self.attempts) - 1, seconds, layers, source)
            self.save()
        self.clock.reserve = 1.3 * (self.clock.spent - start) + 0.01 * self.clock.seconds
        return verdict
