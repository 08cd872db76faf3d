"""The user's score: `evaluate`, with the original's answers to its calls."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparsec.errors import InputError, OptionError
from sparsec.frontend.onnx.source import Source
from sparsec.tools.compression.agreement import Output, mask_of
from sparsec.tools.compression.data import digest
from sparsec.verify.reference import Feeds

Run = Callable[[Mapping[str, Any]], list[np.ndarray]]
Evaluate = Callable[[Run], float]
Model = Callable[[Feeds], Feeds]

MOST_KEPT_BYTES = 4e8  # of the original's answers


@dataclass(frozen=True)
class Scored:
    """A model's score, and its answers beside the original's. There are none unless all of those are known."""

    score: float
    masks: Sequence[Feeds]  # of the feeds, only that which hides padding
    originals: Sequence[Feeds]
    answers: Sequence[Feeds]
    rescore: Callable[[Sequence[Feeds]], float]  # for other answers in their place


class Evaluation:
    def __init__(self, source: Source, evaluate: Evaluate, original: Model) -> None:
        self._source, self._evaluate, self._room = source, evaluate, MOST_KEPT_BYTES
        self._known: dict[bytes, Feeds] = {}
        self.count = 0  # of the examples that it runs

        def remembered(feeds: Feeds) -> Feeds:
            if (key := digest(feeds)) in self._known:
                return self._known[key]
            answers = original(feeds)
            first = next(iter(answers.values()))
            self.count += len(first) if first.ndim else 1
            self._room -= sum(answer.nbytes for answer in answers.values())
            if self._room > 0:
                self._known[key] = answers
            return answers

        self.original_score = self._score(remembered)
        if not self.count:
            raise OptionError("evaluate never called run(feeds), so its score says nothing about the model")

    def of(self, model: Model) -> Scored:
        answers: dict[bytes, Feeds] = {}
        masks, unknown = {}, False

        def recorded(feeds: Feeds) -> Feeds:
            nonlocal unknown
            own, key = model(feeds), digest(feeds)
            if key in self._known:
                answers[key], masks[key] = own, {} if (mask := mask_of(feeds)) is None else {"mask": mask}
            unknown = unknown or key not in self._known
            return own

        def rescore(others: Sequence[Feeds]) -> float:
            table = dict(zip(keys, others, strict=True))
            return self._score(lambda feeds: table.get(digest(feeds)) or model(feeds))

        score = self._score(recorded)
        keys = [] if unknown else list(answers)
        hidden, old, new = ([table[key] for key in keys] for table in (masks, self._known, answers))
        return Scored(score, hidden, old, new, rescore)

    def with_pooling(self, output: Output, original: Model) -> Output:
        """A score that is the same when every token has the mean embedding, or the first, reads nothing else."""
        if self._room <= 0 or any(each[output.name].ndim != 3 for each in self._known.values()):
            return output

        def pooled(feeds: Feeds, output: Output) -> Feeds:
            value, mask = (self._known.get(digest(feeds)) or original(feeds))[output.name], mask_of(feeds)
            lengths = value.shape[1] if mask is None else np.maximum(mask.sum(axis=1, keepdims=True), 1)
            rows = output.rows(value, mask) / (lengths if output.pooling == "mean" else 1)
            return {output.name: np.repeat(rows[:, None].astype(value.dtype), value.shape[1], axis=1)}

        def fits(output: Output) -> bool:
            return math.isclose(self._score(lambda feeds: pooled(feeds, output)), self.original_score, rel_tol=1e-4)

        return next(filter(fits, (replace(output, pooling=pooling) for pooling in ("mean", "first"))), output)

    def _score(self, model: Model) -> float:
        """`evaluate` gets copies, which it may change."""
        try:
            score = self._evaluate(lambda given: [answer.copy() for answer in model(self._typed(given)).values()])
        except Exception as error:
            raise InputError(f"evaluate raised {type(error).__name__}: {error}") from error
        try:
            return float(score)
        except (TypeError, ValueError):
            raise OptionError(f"evaluate must return one number, higher being better; got {score!r:.80}") from None

    def _typed(self, feeds: Mapping[str, Any]) -> Feeds:
        names = [port.name for port in self._source.inputs]
        if not isinstance(feeds, Mapping) or set(feeds) != set(names):
            given = f"the keys {list(feeds)}" if isinstance(feeds, Mapping) else f"a {type(feeds).__name__}"
            raise InputError(f"run was given {given}, but takes a dict with an array for each of {names}")
        return {port.name: np.asarray(feeds[port.name], port.dtype, order="C") for port in self._source.inputs}
