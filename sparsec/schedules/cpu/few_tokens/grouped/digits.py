"""Round each span of a token's inputs to signed bytes."""

import operator
from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from sparsec.formats.few_tokens.grouped import Coding
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.few_tokens.lanes import across
from sparsec.schedules.cpu.integer.dot import as_type, shuffle
from sparsec.schedules.tir import (
    Expr,
    Index,
    Pointer,
    ceil_div,
    divide,
    either,
    function,
    let,
    loop,
    parallel,
    remainder,
    scratch,
    smaller,
    splat,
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
    coding: Coding
    spans: Expr

    def row(self, token: Index, digit: int) -> tuple[Pointer, Pointer]:
        number, length = token * self.coding.digits + digit, self.spans * (self.coding.span // 4) + _GAP_WORDS
        return self.factors + let(number * self.spans * 2), self.words + let(number * length)


def round_inputs(coding: Coding, cpu: Cpu) -> tirx.PrimFunc:
    with function("round_inputs", (coding, cpu)) as routine:
        x, factors, words = routine.pointer("x"), routine.pointer("factors"), routine.pointer("words", "int32")
        tokens, inputs = routine.integer("tokens"), routine.integer("inputs")
        digits = Digits(factors, words, coding, let(coding.spans(inputs)))
        with (
            parallel(ceil_div(tokens, _TASK_TOKENS)) as task,
            loop(task * _TASK_TOKENS, smaller((task + 1) * _TASK_TOKENS, tokens)) as token,
        ):
            rows, padded = [digits.row(token, digit) for digit in range(coding.digits)], scratch(coding.span)
            with loop(digits.spans) as span:
                group = let(divide(span, coding.spans_of_group) * coding.group)
                first = let(group + remainder(span, coding.spans_of_group) * coding.span)
                count, source = let(smaller(group + coding.group, inputs) - first), x + (token * inputs + first)

                def pad() -> None:
                    padded[0] = splat(0.0, coding.span)
                    with loop(count) as at:
                        padded[at] = source[at]
                    _round_span(padded, rows, span, coding, cpu.lanes)

                either(count >= coding.span, lambda: _round_span(source, rows, span, coding, cpu.lanes), pad)
    return routine.built


def _round_span(source: Pointer, rows: list[tuple[Pointer, Pointer]], span: Expr, coding: Coding, lanes: int) -> None:
    """A NaN or an infinity reaches the scale, and so the results."""
    values = [let(source.load(at, lanes)) for at in range(0, coding.span, lanes)]
    sizes = [as_type(value, "int32") & splat(tirx.const(0x7FFFFFFF, "int32"), lanes) for value in values]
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
        factors[2 * span + 1] = across(reduce(operator.add, whole), operator.add) * splat(coding.zero or 1, 1)
        rest = [let((value - digit) * splat(_BASE, lanes)) for value, digit in zip(rest, whole, strict=True)]
        scale = let(scale * splat(1 / _BASE, 1))
