"""Score and time a compiled model beside the original."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from sparsec import progress
from sparsec.compiler import build, plan
from sparsec.errors import InputError, OptionError
from sparsec.frontend.onnx.source import Source
from sparsec.options import Options
from sparsec.runtime.module import Module
from sparsec.tools.compression.agreement import KINDS, compare, describe_outputs
from sparsec.tools.compression.data import Data
from sparsec.tools.compression.evaluation import MOST_KEPT_BYTES, Evaluate, Evaluation, Scored
from sparsec.tools.compression.rehearsal import rehearsed_rate
from sparsec.tools.pruning.sites import Site
from sparsec.tools.pruning.walk import Piece
from sparsec.tools.timing import onnxruntime_session, time_interleaved
from sparsec.verify.reference import Feeds

BATCH_SIZE = 768  # in tokens, or their like
_TIMED_SECONDS = 0.5


@dataclass(frozen=True)
class Verdict:
    score: float
    loss: float  # as a share of the original's score
    divergence: float
    speedup: float
    scored_divergence: float  # on the examples of the score, where that is less: they may have been fitted to


class Judge:
    """Making one runs the original, which is where most faults of the data and of `evaluate` show."""

    def __init__(self, source: Source, sites: Sequence[Site], usual: Feeds, kind: str | None) -> None:
        self._source, self._usual = source, usual
        self._names = [port.name for port in source.outputs]
        self._original = Piece(source, usual, self._names)
        answers = self._original.run(usual)
        self.outputs = describe_outputs(source, sites, answers, kind)
        self._batches: list[Feeds] = []
        self._answers: list[Feeds] = []
        self._labels: list[np.ndarray] = []
        self._evaluation: Evaluation | None = None
        self.original_score, self.count = 1.0, 0  # the count is of what the score is measured on
        self.metric = " and ".join(dict.fromkeys(KINDS[output.kind] for output in self.outputs))
        self.is_agreement, self.pace = True, 0.0  # seconds for a token, or its like, in the original
        self._last: Scored | None = None

    def score_by(self, evaluate: Evaluate) -> None:
        progress.report("scoring the original")
        self._evaluation = evaluation = Evaluation(self._source, evaluate, self._original.run)
        self.is_agreement, self.metric = False, "what evaluate gives"
        self.original_score, self.count = evaluation.original_score, evaluation.count
        self._check_original_score()
        if len(self._names) == 1 and self.outputs[0].kind == "embeddings":
            self.outputs = [evaluation.with_pooling(self.outputs[0], self._original.run)]

    def hold_out(self, data: Data, seconds: float) -> None:
        """As much of it as memory holds, and as the original runs in this time."""
        progress.report("running the original")
        groups, start, size, room = data.grouped(BATCH_SIZE), time.monotonic(), 0, MOST_KEPT_BYTES
        for at in np.random.default_rng(0).permutation(len(groups)):
            self._batches.append(feeds := data.joined(groups[at]))
            answers = self._original.run(feeds)
            self._answers.append({output.name: answers[output.name] for output in self.outputs})
            self._labels += [np.array([each.label for each in groups[at]])] * (groups[at][0].label is not None)
            if broken := [name for name, value in self._answers[-1].items() if not np.isfinite(value).all()]:
                raise InputError(f"the original gives NaN or infinity in {broken[0]!r} for some of the data")
            size += sum(example.size for example in groups[at])
            room -= sum(value.nbytes for value in self._answers[-1].values())
            if room < 0 or time.monotonic() - start > seconds:
                break
        self.pace = (time.monotonic() - start) / size
        if self._labels:
            self.is_agreement, self.metric = False, "accuracy on the held-out labels"
            self.original_score, self.count = self._accuracy(self._answers), sum(map(len, self._labels))
            self._check_original_score()
        elif self.is_agreement:
            self.count = compare(self.outputs, self._batches, self._answers, self._answers).count
        del self._original

    @property
    def held_out(self) -> Sequence[Feeds]:
        return self._batches

    def verdict(self, source: Source) -> Verdict:
        """The module is for this machine. Its arithmetic is that of any other."""
        module = _compiled(source)
        progress.report("scoring")

        def run(feeds: Feeds) -> Feeds:
            return dict(zip(self._names, module.run(None, feeds), strict=True))

        answers = [*map(run, self._batches)]
        agreement = compare(self.outputs, self._batches, self._answers, answers)
        score, self._last = agreement.score, None
        divergence = scored_divergence = agreement.divergence
        if not math.isfinite(divergence):
            return Verdict(math.nan, math.inf, math.inf, self._speedup(module), math.inf)
        if self._labels:
            score = self._accuracy(answers)
            self._last = Scored(score, self._batches, self._answers, answers, self._accuracy)
        elif self._evaluation:
            self._last = scored = self._evaluation.of(run)
            score = scored.score
            if scored.answers:
                own = compare(self.outputs, scored.masks, scored.originals, scored.answers).divergence
                scored_divergence = min(own, divergence)
        loss = (self.original_score - score) / abs(self.original_score) if math.isfinite(score) else math.inf
        return Verdict(score, loss, divergence, self._speedup(module), scored_divergence)

    def rehearsed_rate(self, divergence: float, seconds: float) -> float:
        """From the last verdict's answers. NaN unless they are a classifier's, and all that a true score reads."""
        last, output = self._last, self.outputs[0]
        if not (last and last.answers and len(self._names) == 1 and output.kind == "classes"):
            return math.nan
        return rehearsed_rate(output, last, self.original_score, divergence, seconds)

    def divergence_of(self, source: Source) -> float:
        """In onnxruntime, which is quicker than compiling."""
        piece = Piece(source, self._batches[0], [output.name for output in self.outputs])
        return compare(self.outputs, self._batches, self._answers, [*map(piece.run, self._batches)]).divergence

    def speedup_of(self, source: Source) -> float:
        return self._speedup(_compiled(source))

    def _speedup(self, module: Module) -> float:
        """The original is timed anew each time, since a shared machine's speed drifts by half within a search."""
        engines = {"theirs": onnxruntime_session(self._source.original, threads=1), "ours": module.with_threads(1)}
        calls = {name: partial(engine.run, None, dict(self._usual)) for name, engine in engines.items()}
        times = time_interleaved(calls, _TIMED_SECONDS, min_rounds=1)
        return times["theirs"].median / times["ours"].median

    def _accuracy(self, answers: Sequence[Feeds]) -> float:
        scores = np.concatenate([answer[self.outputs[0].name] for answer in answers])
        labels = np.concatenate(self._labels)
        if scores.ndim != 2 or scores.shape[1] < 2 or len(scores) != len(labels):
            raise OptionError(
                f"labels need an output with a score for each class, but {self.outputs[0].name!r} has "
                f"{list(scores.shape[1:])} values for an example; use evaluate instead"
            )
        if labels.min() < 0 or labels.max() >= scores.shape[1]:
            raise InputError(
                f"the labels run from {labels.min()} to {labels.max()}, but the classes are 0 to {scores.shape[1] - 1}"
            )
        return float(np.mean(scores.argmax(axis=1) == labels))

    def _check_original_score(self) -> None:
        if not math.isfinite(self.original_score) or not self.original_score:
            raise OptionError(f"the original scores {self.original_score}, of which no share can be kept")


def _compiled(source: Source) -> Module:
    progress.report("compiling")
    with progress.listening(lambda *_: None):
        return build(plan(source, Options()))
