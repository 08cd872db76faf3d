"""Quantise fp32 token panels for the integer products.

The result is int32 [panels][ceil(features / 4) + 1][64]. A panel's last line begins with the scale and the zero.
"""

from functools import cache

from tvm import tirx

from sparsec.formats.integer.cells import CELLS_PER_INPUT
from sparsec.formats.integer.words import WORD
from sparsec.schedules.cpu.integer.dot import Dot, as_type, shuffle
from sparsec.schedules.cpu.integer.quantiser import Extremes, Quantiser, fitted
from sparsec.schedules.cpu.panels import PANEL
from sparsec.schedules.tir import (
    Expr,
    Index,
    Pointer,
    ceil_div,
    divide,
    either,
    function,
    index,
    let,
    loop,
    parallel,
    remainder,
    smaller,
    splat,
    view,
    when,
)

_FEATURES_PER_TASK = 512


def lines_for(features: int) -> int:
    return -(-features // WORD) + 1


@cache
def quantise_kernel(dynamic: bool, gathered: bool, dot: Dot) -> tirx.PrimFunc:
    """(tokens, features, x, grid, result). The grid is the scale and the zero-point, and is not read if dynamic."""
    with function("quantise_panels", (dynamic, gathered, dot)) as f:
        tokens, features = f.integer("tokens"), f.integer("features")
        x, grid, result = f.pointer("x"), f.pointer("grid"), f.pointer("result", "int32")
        parts, words = let(ceil_div(features, _FEATURES_PER_TASK)), let(ceil_div(features, WORD))
        tasks = let(ceil_div(tokens, PANEL) * parts)

        def locate(task: Expr) -> tuple[Expr, Expr, Expr, Expr]:
            """The panel, its number of tokens, and the task's range of features."""
            panel, first = let(divide(task, parts)), let(remainder(task, parts) * _FEATURES_PER_TASK)
            held = let(smaller(tokens - panel * PANEL, PANEL))
            return panel, held, first, let(smaller(first + _FEATURES_PER_TASK, features))

        def scan(task: Expr, extremes: Extremes) -> None:
            panel, held, first, end = locate(task)

            def show(count: Index) -> None:
                with loop(first, end) as feature, loop(0, count, extremes.lanes) as token:
                    extremes.show(_held(x + (panel * features + feature) * PANEL, token, extremes.lanes, count))

            either(held == PANEL, lambda: show(PANEL), lambda: show(held))

        quantiser = fitted(tasks, scan, dot) if dynamic else Quantiser(let(grid[0]), let(grid[1]), dot)
        with parallel(tasks) as task:
            panel, held, first, end = locate(task)
            source, lines = view(x + panel * features * PANEL), result + panel * (words + 1) * PANEL

            def fill(count: Index) -> None:
                if gathered:
                    _fill_planes(quantiser, source, lines, first, end, count)
                else:
                    _fill_words(quantiser, source, lines, first, end, count)

            either(held == PANEL, lambda: fill(PANEL), lambda: fill(held))
            with when(first == 0):
                lines[words * PANEL] = tirx.reinterpret("int32", quantiser.scale)
                lines[words * PANEL + 1] = quantiser.stored_zero
    return f.built


def _fill_words(quantiser: Quantiser, x: Pointer, lines: Pointer, first: Expr, end: Expr, held: Index) -> None:
    """A last word that is short repeats a feature, which meets a weight of zero."""
    lanes = quantiser.dot.lanes
    with loop(first, end, WORD) as feature:
        rows = [view(x + smaller(feature + place, end - 1) * PANEL) for place in range(WORD)]
        with loop(0, held, lanes) as token:
            lines[feature * CELLS_PER_INPUT + token] = quantiser.pack([_held(row, token, lanes, held) for row in rows])


def _fill_planes(quantiser: Quantiser, x: Pointer, lines: Pointer, first: Expr, end: Expr, held: Index) -> None:
    """The bytes are put in the order that `interleave` turns into the tokens' own."""
    lanes = quantiser.dot.lanes
    order = [byte // 16 * 16 + byte % 4 * 4 + byte % 16 // 4 for byte in range(WORD * lanes)]
    with loop(first, end) as feature, loop(0, held, WORD * lanes) as token:
        words = quantiser.pack([_held(x + feature * PANEL, token + v * lanes, lanes, held) for v in range(WORD)])
        lines[feature * CELLS_PER_INPUT + divide(token, WORD)] = as_type(
            shuffle([as_type(words, "int8")], order), "int32"
        )


def _held(row: Pointer, token: Expr, lanes: int, held: Index) -> Expr:
    """Zero in the lanes past the last token, which hold anything."""
    values = row.load(token, lanes)
    if isinstance(held, int):
        return values
    places = tirx.Ramp(tirx.const(0, "int32"), tirx.const(1, "int32"), lanes)
    return tirx.Select(places < splat(index(held - token).astype("int32"), lanes), values, splat(0.0, lanes))
