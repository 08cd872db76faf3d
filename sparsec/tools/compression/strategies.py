"""Two ways to look for the fastest model within the divergence that the promise allows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from sparsec.tools.compression.allocation import Allocation
from sparsec.tools.compression.clock import OutOfTime
from sparsec.tools.compression.network import Network
from sparsec.tools.compression.probing import probed
from sparsec.tools.compression.search import Search
from sparsec.tools.compression.survey import Sensitivity
from sparsec.verify.reference import Feeds

if TYPE_CHECKING:
    from sparsec.tools.compression.distilling.teacher import Teacher

_MOST_ROUNDS, _MOST_REFITS = 7, 10
_MOST_IDLE_ROUNDS = 2  # in a row, that could neither prune nor improve the model
_ROUND_OVER_OVERHEAD = 3.5  # so that most of a round's time is spent distilling
_HEALING = 0.9  # what one more round of distilling leaves of the divergence
_GROWTH = 0.75  # a round's aim over the next one's
# A round's time over that of the model that it surveyed. The survey harms one layer at a time, and cannot see further.
_BOLDEST_FIRST_STEP, _BOLDEST_STEP = 0.25, 0.6
_NEAR, _TOO_FAR = 1.05, 1.35  # times the divergence that was aimed at
_FEW_CLASSES, _CLASSIFIERS_SAMPLE = 20, 3.0  # the second is beside a usual sample
_LAST_SHARE = 0.7  # of the time that is left, for the last round: its score may be unlucky, and need more chances
_ALIKE = 0.02  # of two models' times


@dataclass(frozen=True)
class _Stage:
    network: Network
    allocation: Allocation | None  # that made it
    divergence: float

    @property
    def seconds(self) -> float:
        return self.allocation.seconds if self.allocation else math.inf


def only_refit(search: Search) -> None:
    dense = search.dense
    batches, few = search.sample(dense, 1.5), search.sample(dense, min(6 / len(dense.sites), 1))
    _refit_from_the_original(search, batches, probed(dense, search.outputs, few, search.clock.check), 0.6)


def refit_and_distil(search: Search, teacher: "Teacher") -> None:
    """A classifier gains less from distilling than from refitting to more examples, so that comes first."""
    dense, base = search.dense, _Stage(search.dense, None, 0.0)
    if teacher.classifies:
        batches = search.sample(dense, _CLASSIFIERS_SAMPLE)
        sensitivity = teacher.sensitivity(dense, batches, search.clock.check)
        if stage := _refit_from_the_original(search, batches, sensitivity, _left_by_refitting(search, teacher)):
            base = stage
    Gradual(search, teacher, base).run()


def _refit_from_the_original(
    search: Search, batches: Sequence[Feeds], sensitivity: Sensitivity, remaining: float
) -> _Stage | None:
    """One survey serves every attempt. Gives the fastest that was accepted or is within the limit."""
    dense, clock = search.dense, search.clock
    allocator = search.allocator(dense, batches, sensitivity)
    boldness, took, tried = 0.8, 0.0, list[float]()
    kept: _Stage | None = None
    shares: dict[float, float] = {}  # `remaining`, by the divergence at which it was found
    least = _BOLDEST_FIRST_STEP * allocator.unpruned_seconds
    while len(tried) < _MOST_REFITS and boldness > 1e-4:
        if clock.left < took:
            raise OutOfTime
        aim = boldness * search.steering.limit
        remaining = _interpolated(shares, aim) if shares else remaining
        allocation = allocator.within(aim, remaining, least)
        if search.best and search.best.seconds <= (1 + _ALIKE) * allocation.seconds:
            break
        if any(abs(allocation.seconds / other - 1) < _ALIKE for other in tried):
            boldness *= 0.85
            continue
        start, least = clock.spent, min(least, _BOLDEST_STEP * allocation.seconds)
        network = search.refitted(dense, allocation, batches, sensitivity)
        divergence = search.attempt("refitted", network, allocation).divergence
        tried.append(allocation.seconds)
        accepted, reached = search.attempts[-1].accepted, divergence / (search.steering.limit + 1e-30)
        if (accepted or reached <= _NEAR) and (not kept or allocation.seconds < kept.seconds):
            kept = _Stage(network, allocation, divergence)
        shares[float(np.clip(divergence, 1e-30, 1e30))] = _share_done(divergence, allocation, remaining)
        took = clock.spent - start
        # A divergence beyond the limit has corrected `remaining`. Within it the score was unlucky, and needs room.
        boldness = 1.0 if accepted else 0.9 * boldness if reached > 1 else 0.7 * min(boldness, reached)
    return kept


class Gradual:
    """Each round surveys the last round's model, prunes it further, refits it and distils it."""

    def __init__(self, search: Search, teacher: "Teacher", base: _Stage) -> None:
        self._search, self._teacher, self._clock = search, teacher, search.clock
        self._base = base
        # These are learnt as the rounds go.
        self._left_by_refitting = _left_by_refitting(search, teacher)  # of the surveyed harm
        self._left_by_distilling = 0.9 if teacher.classifies else 0.6  # of that
        self._overhead = 0.0  # the seconds of a round before its distilling
        self._caution = 1.0

    def run(self) -> None:
        search, clock, idle = self._search, self._clock, 0
        for done in range(_MOST_ROUNDS):
            base = self._base
            stage, rounds = self._pruned(_MOST_ROUNDS - done) if clock.left > 2 * self._overhead else (base, 1)
            share = (clock.left - (rounds - 1) * (0.8 * self._overhead + clock.reserve)) / rounds
            if rounds == 1 and (1 - _LAST_SHARE) * share > 2 * clock.reserve and done < _MOST_ROUNDS - 1:
                share *= _LAST_SHARE
            network = self._teacher.distilled(stage.network, max(share, clock.left / (2 * rounds)))
            idle = idle + 1 if network is base.network else 0
            if idle == _MOST_IDLE_ROUNDS:
                return
            if not idle:
                method = "refitted" if network is stage.network else "distilled"
                self._learn(
                    stage,
                    _Stage(network, stage.allocation, search.attempt(method, network, stage.allocation).divergence),
                )
            if clock.left < 0.02 * clock.seconds:
                raise OutOfTime

    def _pruned(self, most_rounds: int) -> tuple[_Stage, int]:
        """The next model to distil, and the number of rounds that there is time for."""
        search, clock, base, start = self._search, self._clock, self._base, self._clock.spent
        batches = search.sample(base.network)
        sensitivity = self._teacher.sensitivity(base.network, batches, clock.check)
        allocator = search.allocator(base.network, batches, sensitivity)
        cost = _ROUND_OVER_OVERHEAD * ((self._overhead or 1.7 * (clock.spent - start)) + clock.reserve)
        rounds = int(np.clip(round((clock.seconds - start) / cost), 1, most_rounds))
        aim = self._caution * search.steering.limit * _GROWTH ** max(rounds - 1.6, 0 if base.allocation else 0.5)
        stage, room = base, aim - _HEALING * base.divergence
        least = _BOLDEST_STEP * base.seconds if base.allocation else _BOLDEST_FIRST_STEP * allocator.unpruned_seconds
        for _ in range(3):  # a refit is cheap beside distilling a model that is far off
            began, remaining = clock.spent, self._left_by_refitting * self._left_by_distilling
            allocation = allocator.within(room, remaining, least)
            if allocation.seconds > (1 - _ALIKE) * base.seconds:
                return base, rounds
            if abs(allocation.seconds / stage.seconds - 1) < _ALIKE:
                break
            network = search.refitted(base.network, allocation, batches, sensitivity)
            stage = _Stage(network, allocation, search.divergence_of(network))
            if stage.divergence <= search.steering.limit and (not search.best or stage.seconds < search.best.seconds):
                search.attempt("refitted", network, allocation)
            added = max(stage.divergence - base.divergence, 0)
            self._left_by_refitting = _share_done(added, allocation, self._left_by_refitting)
            self._overhead = self._overhead or clock.spent - start
            expected = _HEALING * base.divergence + self._left_by_distilling * added
            too_far = expected > min(_TOO_FAR * search.steering.limit, (2 if rounds > 1 else 1.1) * aim)
            if not (too_far or expected < 0.6 * aim) or clock.left < (1.5 if too_far else 10) * (clock.spent - began):
                break
        return stage, rounds

    def _learn(self, before: _Stage, after: _Stage) -> None:
        base, search = self._base, self._search
        if before is not base and math.inf > before.divergence > base.divergence:
            left = (after.divergence - _HEALING * base.divergence) / (before.divergence - base.divergence)
            self._left_by_distilling = float(np.clip(left, 0.1, 1.0) ** 0.7 * self._left_by_distilling**0.3)
        # More distilling seldom saves a model that was rejected near the limit. A smaller step from the last one may.
        reach = _GROWTH if base.allocation else _NEAR / self._left_by_distilling**0.5
        accepted = search.attempts[-1].accepted
        if before is base or accepted or after.divergence <= reach * search.steering.limit:
            self._base = after
        self._caution = 1.0 if accepted else 0.85 * self._caution


def _left_by_refitting(search: Search, teacher: "Teacher") -> float:
    """A first guess. A gradient understates the harm where the original is sure of one of a few classes."""
    return 8.0 if teacher.classifies and search.outputs[0].width < _FEW_CLASSES else 1.0


def _interpolated(points: Mapping[float, float], at: float) -> float:
    """By a power law between the nearest points: the layers' harms compound, so their sum tells less as it grows."""
    return math.exp(np.interp(math.log(at + 1e-30), *np.log(sorted(points.items())).T))


def _share_done(divergence: float, allocation: Allocation, guess: float) -> float:
    """Of the surveyed harm of pruning."""
    if allocation.pruning_harm <= 0:
        return guess
    found = max(divergence - allocation.rounding_harm, divergence / 2) / allocation.pruning_harm
    return float(np.clip(found, guess / 8, 30 * guess))
