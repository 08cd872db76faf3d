"""The transforms around the four products of `Winograd`."""

from sparsec.formats.convolution.winograd import TERMS, Winograd
from sparsec.schedules.tir import Expr, Pointer, let, loop

_INPUT_TERMS = ((0, -1, 2), (1, 1, 2), (2, -1, 1), (1, -1, 3))  # of four input rows: one, plus or minus another


def stage_term(format: Winograd, term: int, rows: Pointer, channels: Expr, staged: Pointer) -> None:
    """From channels as `format.tiling` stages them, to one term as `format.term` reads it."""
    tiling, lanes, pairs = format.tiling, format.tiling.lanes, format.term.tiling.vectors
    first, sign, second = _INPUT_TERMS[term]
    with loop(channels * tiling.window.size[1]) as line:
        for pair in range(pairs):
            one, other = (rows.load((line * tiling.line_length + 2 * pair + n) * lanes, lanes) for n in (first, second))
            staged[(line * pairs + pair) * lanes] = one + other if sign > 0 else one - other


def join_terms(format: Winograd, terms: Pointer, rows: Expr, sums: Pointer) -> None:
    """From [terms][rows][pairs] to [rows][vectors]."""
    lanes = format.tiling.lanes
    count = let(rows * format.term.tiling.vectors)
    with loop(count) as pair:
        a, b, c, d = (let(terms.load((term * count + pair) * lanes, lanes)) for term in range(TERMS))
        sums[2 * pair * lanes] = a + b + c
        sums[(2 * pair + 1) * lanes] = b - c - d
