"""Generate tokens from a decoder, one after another."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from sparsec.errors import ModelError, OptionError
from sparsec.runtime.conversation import Conversation, as_tokens
from sparsec.runtime.module import Module

_FIRST_NUCLEUS = 64  # tokens that are sorted at first, since sorting a whole vocabulary costs as much as a step


def generate(
    module: Module | Conversation,
    prompt_ids: Iterable[int],
    max_tokens: int = 64,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: Iterable[int] | int = (),
    seed: int | None = None,
) -> Iterator[int]:
    """The token ids that follow the prompt, each computed when it is asked for.

    Args:
        module: a decoder with a key/value cache. Given a Conversation instead, only that part of the prompt is read
            which differs from what it holds.
        temperature: 0 takes the likeliest token. Above 0, tokens are drawn, and more evenly the higher it is.
        top_k: draw only from so many of the likeliest tokens.
        top_p: draw only from the fewest likeliest tokens that have this probability together.
        stop: token ids that end the text. They are not yielded.
        seed: makes the draws repeatable.
    """
    conversation = module if isinstance(module, Conversation) else Conversation(module)
    prompt = as_tokens(prompt_ids)
    conversation._check_length(len(prompt))
    _check("max_tokens", max_tokens, _is_whole(max_tokens, 0), "a whole number from 0")
    _check("temperature", temperature, isinstance(temperature, Real) and 0 <= temperature < math.inf, "0 or more")
    _check("top_k", top_k, top_k is None or _is_whole(top_k, 1), "a whole number from 1, or None")
    _check("top_p", top_p, top_p is None or (isinstance(top_p, Real) and 0 < top_p <= 1), "above 0 and at most 1")
    _check("seed", seed, seed is None or _is_whole(seed, 0), "a whole number from 0, or None")
    stops = list(stop) if isinstance(stop, Iterable) else [] if stop is None else [stop]
    _check("stop", stop, all(_is_whole(token, 0) for token in stops), "token ids")
    sampler = _Sampler(temperature, top_k, top_p, np.random.default_rng(seed))
    return _continue(conversation, prompt, max_tokens, sampler, set(stops))


def _is_whole(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _check(name: str, value: object, holds: bool, wanted: str) -> None:
    if not holds:
        raise OptionError(f"{name} must be {wanted}; got {value!r:.60}")


@dataclass(frozen=True)
class _Sampler:
    temperature: float
    top_k: int | None
    top_p: float | None
    random: "np.random.Generator"  # in quotes, so that loading a module does not import it

    def choose(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # or the first NaN
        if not math.isfinite(logits[best]):
            raise ModelError(f"the model's logits hold {logits[best]}, so no token can be chosen")
        if self.temperature == 0:
            return best
        tokens = np.arange(len(logits)) if self.top_k is None else _highest(logits, self.top_k)
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits[tokens] - logits[best]) / np.float64(self.temperature))
        if self.top_p is not None and self.top_p < 1:
            kept = _nucleus(weights, self.top_p * weights.sum())
            tokens, weights = tokens[kept], weights[kept]
        totals = np.cumsum(weights)
        return int(tokens[np.searchsorted(totals, self.random.random() * totals[-1], "right")])


def _highest(values: np.ndarray, count: int) -> np.ndarray:
    """Their places, the highest first."""
    places = np.argpartition(-values, count - 1)[:count] if count < len(values) else np.arange(len(values))
    return places[np.lexsort((places, -values[places]))]


def _nucleus(weights: np.ndarray, mass: float, count: int = _FIRST_NUCLEUS) -> np.ndarray:
    places = _highest(weights, count)
    needed = int(np.searchsorted(np.cumsum(weights[places]), mass)) + 1
    return places[:needed] if needed <= count or count >= len(weights) else _nucleus(weights, mass, 16 * count)


def _continue(
    conversation: Conversation, prompt: np.ndarray, most: int, sampler: _Sampler, stops: set[int]
) -> Iterator[int]:
    held = conversation.tokens[: len(prompt) - 1]  # the last token is read in any case, for its logits
    differing = np.flatnonzero(prompt[: len(held)] != held)
    conversation.rewind(shared := int(differing[0]) if len(differing) else len(held))
    unread: Iterable[int] = prompt[shared:]
    for _ in range(most):
        token = sampler.choose(conversation.read(unread)[0])
        if token in stops:
            return
        yield token
        unread = [token]
