"""How much divergence the promise allows.

A score on a few hundred examples is noisy, and a search that trusted it would pick a lucky model. The divergence is
smooth. So the loss of score is taken to follow it, at a rate that is learnt from all the attempts together.
"""

import math

import numpy as np

from sparsec.tools.compression.judge import Judge, Verdict

_RATES = np.geomspace(1e-3, 1e4, 400)
_USUAL_RATE, _RATE_SPREAD = 0.16, 0.7  # of a task's loss to the divergence, and of its logarithm
_REHEARSED_SPREAD, _REHEARSED_TRUST = 0.4, 0.8
_TELLING, _MOST_REHEARSED = 12, 0.3  # answers that are lost; the divergence
_TOP_CHOICE_RATE = 0.3  # of changed top choices to the root of the divergence
_MISFIT = 0.25  # of the rule itself
_MARGIN_ERRORS, _MOST_MARGIN = 2.0, 1 / 3  # standard errors; a share of the loss that is allowed
_AIM, _BOLDEST = 0.95, 4.0  # the aim is at most so many times the largest divergence seen, or the usual


class Steering:
    def __init__(self, judge: Judge, keep: float) -> None:
        kinds = {output.kind for output in judge.outputs}
        self._allowed, self._count, self._verdicts = 1 - keep, judge.count, list[Verdict]()
        self._choices = not kinds.isdisjoint(("classes", "tokens"))
        self._power, self._usual = 1.0, _USUAL_RATE
        if judge.is_agreement:
            self._power = 1.0 if kinds == {"embeddings"} else 0.5
            self._usual = _TOP_CHOICE_RATE if self._choices else 1.0
        self._judge, self._spread = judge, _RATE_SPREAD
        self._is_divergence = judge.is_agreement and not self._choices
        self._counts_flips = judge.is_agreement and self._choices
        error = (
            math.sqrt(self._allowed / self._count)
            if self._choices or not judge.is_agreement
            else self._allowed / math.sqrt(self._count)
        )
        self.margin = min(_MARGIN_ERRORS * error, _MOST_MARGIN * self._allowed)

    def learn(self, verdict: Verdict, seconds: float) -> None:
        """The first verdict is rehearsed, for about this time."""
        if not (math.isfinite(verdict.loss) and verdict.scored_divergence > 0):
            return
        if not self._verdicts:
            telling = max(_TELLING / self._count, self._allowed) / self._usual
            if math.isfinite(rate := self._judge.rehearsed_rate(min(telling, _MOST_REHEARSED), seconds)):
                self._usual *= max(rate / self._usual, 1 / 3) ** _REHEARSED_TRUST
                self._spread = _REHEARSED_SPREAD
        self._verdicts.append(verdict)

    def accepts(self, verdict: Verdict) -> bool:
        scored, unseen = (self._rate() * each**self._power for each in (verdict.scored_divergence, verdict.divergence))
        # Luck on examples that were fitted to says less about the others.
        told = verdict.scored_divergence / verdict.divergence if 0 < verdict.divergence < math.inf else 1.0
        expected = unseen + told * (verdict.loss - scored) / 2
        return verdict.loss <= self._allowed and expected <= self._allowed - self.margin

    @property
    def limit(self) -> float:
        """The divergence to aim at."""
        rate, usual = (
            (_AIM * (self._allowed - self.margin) / each) ** (1 / self._power) for each in (self._rate(), self._usual)
        )
        return min(rate, max([usual, *(_BOLDEST * verdict.divergence for verdict in self._verdicts)]))

    def _rate(self) -> float:
        log_odds = -0.5 * (np.log(_RATES / self._usual) / self._spread) ** 2
        for verdict in self._verdicts:
            expected = np.minimum(_RATES * verdict.scored_divergence**self._power, 1)
            flips = _TOP_CHOICE_RATE * math.sqrt(verdict.scored_divergence) * (1 if self._choices else 0.2)
            variance = (expected if self._counts_flips else flips) / self._count + (_MISFIT * expected) ** 2 + 1e-12
            variance *= math.sqrt(len(self._verdicts))  # the same examples score them all, so their luck is shared
            if self._is_divergence:
                variance = (0.05 * expected) ** 2 + 1e-18
            log_odds -= 0.5 * ((min(verdict.loss, 1) - expected) ** 2 / variance + np.log(variance))
        odds = np.exp(log_odds - log_odds.max())
        return float(np.exp(odds @ np.log(_RATES) / odds.sum()))
