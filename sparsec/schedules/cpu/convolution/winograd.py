"""The transforms before and after the products of `Winograd`."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from tvm import tirx

from sparsec.formats.convolution.winograd import POINTS, Winograd
from sparsec.schedules.tir import Expr, function, lanes_of, let, loop, splat


@cache
def input_routine(format: Winograd) -> tirx.PrimFunc:
    """(staged, terms, channels, pitch): from `format.staging` to `format.term`'s, with terms so many values apart."""
    staging, term, (down, across) = format.staging, format.term.tiling, format.outputs
    lanes, columns = staging.lanes, across + 2 if across > 1 else 1
    with function("winograd_inputs", (staging, format.outputs)) as f:
        staged, terms, channels, pitch = f.pointer("staged"), f.pointer("terms"), *f.integers("channels", "pitch")
        with loop(channels * term.window.size[1]) as line, loop(term.channel_vectors // term.window.size[1]) as number:
            source = staged + (line * columns * staging.lines * staging.line_length + number * down) * lanes
            target = terms + (line * term.lines * term.line_length + number) * lanes
            grid = [
                _inputs(
                    [
                        source.load((column * staging.lines * staging.line_length + row) * lanes, lanes)
                        for row in range(down + 2 if down > 1 else 1)
                    ]
                )
                for column in range(columns)
            ]
            for row, values in enumerate(zip(*grid, strict=True)):
                for column, value in enumerate(_inputs(values)):
                    target[(row * columns + column) * pitch] = value
    return f.built


@cache
def output_routine(format: Winograd) -> tirx.PrimFunc:
    """(terms, sums, rows, pitch): from [terms][rows][vectors of a term] to [rows][vectors][lanes × outputs across]."""
    (down, across), lanes, vectors = format.outputs, format.tiling.lanes, format.term.tiling.vectors
    columns = across + 2 if across > 1 else 1
    order = [pixel % across * lanes + pixel // across for pixel in range(lanes * across)]
    with function("winograd_outputs", (lanes, vectors, format.outputs)) as f:
        terms, sums, rows, pitch = f.pointer("terms"), f.pointer("sums"), *f.integers("rows", "pitch")
        with loop(rows * vectors) as number:
            grid = [
                _outputs(
                    [terms.load(term * pitch + number * lanes, lanes) for term in range(column, format.terms, columns)]
                )
                for column in range(columns)
            ]
            for row, values in enumerate(zip(*grid, strict=True)):
                sums[(number * down + row) * lanes * across] = tirx.Shuffle(_outputs(values), order)
    return f.built


def _inputs(pixels: Sequence[Expr]) -> list[Expr]:
    """A term's coefficients are those of the polynomial whose roots are the other points."""
    if len(pixels) == 1:
        return list(pixels)
    values, points = [let(pixel) for pixel in pixels], POINTS[len(pixels) - 2]
    every = np.poly(np.square(points))[::-1]
    terms = [_weighted(every, values[:-1:2])]
    for point in points:
        others = np.atleast_1d(np.poly([other**2 for other in points if other != point]))[::-1]
        even, odd = _weighted(others, values[2::2]), _weighted(others, values[1:-1:2])
        terms += [_weighted([sign * point, 1], [odd, even]) for sign in (1, -1)]
    return [*terms, _weighted(every, values[1::2])]


def _outputs(terms: Sequence[Expr]) -> list[Expr]:
    """Output k is the sum of each term times its point to the power k."""
    if len(terms) == 1:
        return list(terms)
    (zero, *pairs, infinite), count = [let(term) for term in terms], len(terms) - 2
    parts = [[_weighted([1, sign], pair) for pair in zip(pairs[::2], pairs[1::2], strict=True)] for sign in (1, -1)]
    ends = {0: [zero], count - 1: [infinite]}
    return [_weighted([*np.power(POINTS[count], k), 1], [*parts[k % 2], *ends.get(k, [])]) for k in range(count)]


def _weighted(factors: Sequence[float] | np.ndarray, values: Sequence[Expr]) -> Expr:
    """Their sum, with a plain value first, so that the others are multiply-adds."""
    (first, total), *rest = sorted(zip(factors, values, strict=False), key=lambda pair: pair[0] != 1)
    total = total if first == 1 else total * splat(first, lanes_of(total))
    for factor, value in rest:
        total = (
            total + value
            if factor == 1
            else total - value
            if factor == -1
            else value * splat(factor, lanes_of(value)) + total
        )
    return let(total)
