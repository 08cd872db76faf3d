"""Score and time a compiled model beside the original."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparsec import progress
from sparsec.compiler import build, plan
from sparsec.errors import InputError, OptionError
from sparsec.frontend.onnx.source import Source
from sparsec.options import Options
from sparsec.runtime.module import Module
from sparsec.tools.compression.agreement import KINDS, compare, describe_outputs, mask_of
from sparsec.tools.compression.data import Data, digest
from sparsec.tools.pruning.sites import Site
from sparsec.tools.pruning.walk import Piece
from sparsec.tools.timing import onnxruntime_session
from sparsec.verify.reference import Feeds

Run = Callable[[Mapping[str, Any]], list[np.ndarray]]
Evaluate = Callable[[Run], float]

BATCH_SIZE = 768  # in tokens, or their like
_MOST_KEPT_BYTES = 4e8  # of the original's answers
_TIMED_SECONDS, _TIMED_RUNS = 0.5, (2, 200)


@dataclass(frozen=True)
class Verdict:
    score: float
    loss: float  # as a share of the original's score
    divergence: float
    speedup: float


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
        self._evaluate: Evaluate | None = None
        self.original_score, self.count = 1.0, 0  # the count is of what the score is measured on
        self.metric = " and ".join(dict.fromkeys(KINDS[output.kind] for output in self.outputs))
        self.is_agreement, self.pace = True, 0.0  # seconds for a token, or its like, in the original
        self._baseline = 0.0

    def score_by(self, evaluate: Evaluate) -> None:
        progress.report("scoring the original")
        known: dict[bytes, list[np.ndarray]] = {}
        room = _MOST_KEPT_BYTES

        def original(given: Mapping[str, Any]) -> list[np.ndarray]:
            nonlocal room
            feeds = self._typed(given)
            if (key := digest(feeds)) in known:
                return [answer.copy() for answer in known[key]]
            answers = list(self._original.run(feeds).values())
            self.count += len(answers[0]) if answers[0].ndim else 1
            if (room := room - sum(answer.nbytes for answer in answers)) > 0:
                known[key] = [answer.copy() for answer in answers]
            return answers

        self._evaluate, self.is_agreement, self.metric = evaluate, False, "what evaluate gives"
        self.original_score = _called(evaluate, original)
        if not self.count:
            raise OptionError("evaluate never called run(feeds), so its score says nothing about the model")
        self._check_original_score()
        if room > 0 and len(self._names) == 1 and self.outputs[0].kind == "embeddings":
            self._find_pooling(evaluate, original)

    def hold_out(self, data: Data, seconds: float) -> None:
        """As much of it as memory holds, and as the original runs in this time."""
        progress.report("running the original")
        groups, start, size, room = data.grouped(BATCH_SIZE), time.monotonic(), 0, _MOST_KEPT_BYTES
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
        session = onnxruntime_session(self._source.original, threads=1)
        self._baseline = _seconds_of(lambda: session.run(None, dict(self._usual)))

    @property
    def held_out(self) -> Sequence[Feeds]:
        return self._batches

    def verdict(self, source: Source) -> Verdict:
        """The module is for this machine. Its arithmetic is that of any other."""
        module = _compiled(source)
        progress.report("scoring")
        answers = [dict(zip(self._names, module.run(None, feeds), strict=True)) for feeds in self._batches]
        agreement = compare(self.outputs, self._batches, self._answers, answers)
        if not math.isfinite(agreement.divergence):
            return Verdict(math.nan, math.inf, math.inf, self._speedup(module))
        score = self._accuracy(answers) if self._labels else agreement.score
        if self._evaluate:
            score = _called(self._evaluate, lambda feeds: module.run(None, self._typed(feeds)))
        loss = (self.original_score - score) / abs(self.original_score) if math.isfinite(score) else math.inf
        return Verdict(score, loss, agreement.divergence, self._speedup(module))

    def divergence_of(self, source: Source) -> float:
        """In onnxruntime, which is quicker than compiling."""
        piece = Piece(source, self._batches[0], [output.name for output in self.outputs])
        return compare(self.outputs, self._batches, self._answers, [*map(piece.run, self._batches)]).divergence

    def speedup_of(self, source: Source) -> float:
        return self._speedup(_compiled(source))

    def _speedup(self, module: Module) -> float:
        alone = module.with_threads(1)
        return self._baseline / _seconds_of(lambda: alone.run(None, self._usual))

    def _typed(self, feeds: Mapping[str, Any]) -> Feeds:
        names = [port.name for port in self._source.inputs]
        if not isinstance(feeds, Mapping) or set(feeds) != set(names):
            given = f"the keys {list(feeds)}" if isinstance(feeds, Mapping) else f"a {type(feeds).__name__}"
            raise InputError(f"run was given {given}, but takes a dict with an array for each of {names}")
        return {port.name: np.asarray(feeds[port.name], port.dtype, order="C") for port in self._source.inputs}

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

    def _find_pooling(self, evaluate: Evaluate, original: Run) -> None:
        """A score that is the same when every token has the mean embedding, or the first, reads nothing else."""
        count = self.count
        for pooling in ("mean", "first"):
            output, ranks = replace(self.outputs[0], pooling=pooling), set[int]()

            def pooled(feeds: Mapping[str, Any], output: Any = output, ranks: set[int] = ranks) -> list[np.ndarray]:
                (value,), mask = original(feeds), mask_of(self._typed(feeds))
                ranks.add(value.ndim)
                if value.ndim != 3:
                    return [value]
                lengths = value.shape[1] if mask is None else np.maximum(mask.sum(axis=1, keepdims=True), 1)
                rows = output.rows(value, mask) / (lengths if output.pooling == "mean" else 1)
                return [np.repeat(rows[:, None].astype(value.dtype), value.shape[1], axis=1)]

            same = math.isclose(_called(evaluate, pooled), self.original_score, rel_tol=1e-4)
            if same or ranks != {3}:
                self.outputs = [output] if ranks == {3} else self.outputs
                break
        self.count = count


def _compiled(source: Source) -> Module:
    progress.report("compiling")
    with progress.listening(lambda *_: None):
        return build(plan(source, Options()))


def _called(evaluate: Evaluate, run: Run) -> float:
    try:
        score = evaluate(run)
    except Exception as error:
        raise InputError(f"evaluate raised {type(error).__name__}: {error}") from error
    try:
        return float(score)
    except (TypeError, ValueError):
        raise OptionError(f"evaluate must return one number, higher being better; got {score!r:.80}") from None


def _seconds_of(call: Callable[[], object]) -> float:
    """Of this thread's processor time, which other programs disturb least."""
    times: list[float] = []
    while len(times) < _TIMED_RUNS[0] or (sum(times) < _TIMED_SECONDS and len(times) < _TIMED_RUNS[1]):
        start = time.thread_time()
        call()
        times.append(time.thread_time() - start)
    return max(min(times), 1e-9)
