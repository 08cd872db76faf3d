"""Round each span of a token's inputs to signed bytes."""

import operator
from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.grouped import GroupedLevels
from sparsec.schedules.cpu.integer.dot import across, as_type, shuffle
from sparsec.schedules.tir import (
    Expr,
    Function,
    Index,
    Pointer,
    ceil_div,
    kernel,
    let,
    loop,
    parallel,
    scratch,
    smaller,
    splat,
    view,
)

_LARGEST = 127.0
_BASE = 2 * _LARGEST  # what rounding leaves is at most a half
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits
_TINY = 1e-36  # the largest digit divided by this is still finite
_GAP_WORDS = 16  # between rows, so that they do not meet in one cache set
_TASK_TOKENS = 16


@dataclass(frozen=True)
class Digits:
    """Each digit of each token is a row of `words`, and one of `factors` with two values for each span.

    They are the digit's scale, and the sum of the span's bytes, times the zero-point if all groups have the same.
    """

    factors: Pointer
    words: Pointer
    coding: GroupedLevels

    def row(self, token: Index, digit: int) -> tuple[Pointer, Pointer]:
        coding = self.coding
        number, length = token * coding.digits + digit, coding.spans * coding.span // 4 + _GAP_WORDS
        return self.factors + number * coding.spans * 2, self.words + number * length

    def from_token(self, token: Index) -> "Digits":
        """To be read. Its rows are at fixed distances from one address, which spares registers."""
        factors, words = self.row(token, 0)
        return Digits(view(factors), view(words), self.coding)


@kernel("round_inputs")
def round_inputs(routine: Function, coding: GroupedLevels, cpu: Cpu) -> None:
    x, factors, words = routine.pointer("x"), routine.pointer("factors"), routine.pointer("words", "int32")
    tokens, _ = routine.integer("tokens"), routine.integer("inputs")
    with (
        parallel(ceil_div(tokens, _TASK_TOKENS)) as task,
        loop(task * _TASK_TOKENS, smaller((task + 1) * _TASK_TOKENS, tokens)) as token,
    ):
        rows = [Digits(factors, words, coding).row(token, digit) for digit in range(coding.digits)]
        source = _in_whole_spans(x + token * coding.inputs, coding)
        with loop(coding.spans) as span:
            _round_span(source + span * coding.span, rows, span, coding, cpu.lanes)


def _in_whole_spans(x: Pointer, coding: GroupedLevels) -> Pointer:
    if coding.spans * coding.span == coding.inputs:
        return x
    padded = scratch(coding.spans * coding.span)
    with loop(coding.spans) as span:
        padded[span * coding.span] = splat(0.0, coding.span)
    with loop(ceil_div(coding.inputs, coding.group)) as group:
        first, own = let(group * coding.group), padded + group * (coding.spans_of_group * coding.span)
        with loop(smaller(coding.group, coding.inputs - first)) as at:
            own[at] = x[first + at]
    return padded


def _round_span(
    source: Pointer, rows: list[tuple[Pointer, Pointer]], span: Expr, coding: GroupedLevels, lanes: int
) -> None:
    """A NaN or an infinity reaches the scale, and so the results."""
    values = [let(source.load(at, lanes)) for at in range(0, coding.span, lanes)]
    sizes = [as_type(value, "int32") & splat(0x7FFFFFFF, lanes, "int32") for value in values]
    bits = across(reduce(tirx.max, sizes), tirx.max)
    tiny, largest = splat(_TINY, 1), let(tirx.reinterpret("float32", bits))
    inverse = let(splat(splat(_LARGEST, 1) / tirx.Select(largest < tiny, tiny, largest), lanes))
    scale = let(tirx.Select(largest < tiny, splat(0.0, 1), largest / splat(_LARGEST, 1)))
    rest, rounder = [let(value * inverse) for value in values], splat(_ROUNDER, lanes)
    for factors, words in rows:
        biased = [let(value + rounder) for value in rest]
        whole = [let(value - rounder) for value in biased]
        together = min(4, len(biased))
        for at in range(0, len(biased), together):
            wide = shuffle([as_type(value, "int32") for value in biased[at : at + together]], range(together * lanes))
            words[span * (coding.span // 4) + at * lanes // 4] = as_type(
                wide.astype(f"int8x{together * lanes}"), "int32"
            )
        factors[2 * span] = scale
        factors[2 * span + 1] = across(reduce(operator.add, whole), operator.add) * splat(coding.zero_point or 1, 1)
        rest = [let((value - digit) * splat(_BASE, lanes)) for value, digit in zip(rest, whole, strict=True)]
        scale = let(scale * splat(1 / _BASE, 1))
