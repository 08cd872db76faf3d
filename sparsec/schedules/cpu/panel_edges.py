"""Conversions between row-major tensors and token panels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from sparsec.hardware import Cpu
from sparsec.schedules.cpu.panels import PANEL, width_of
from sparsec.schedules.tir import (
    Expr,
    Function,
    Index,
    ceil_div,
    divide,
    invoke,
    kernel,
    let,
    loop,
    parallel,
    remainder,
    smaller,
    splat,
)

_SIDE = 8
_FEATURES_PER_TASK = 1024
# Each round pairs vectors that are a distance apart. x86 has one instruction for each of these shuffles.
_ROUNDS = (
    (1, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)),
    (2, (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
    (4, (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
)
_ORDER = (0, 2, 1, 3, 4, 6, 5, 7)  # in which the rounds leave the columns


@kernel("to_panels")
def to_panels_kernel(f: Function, cpu: Cpu) -> None:
    """(tokens, features, rows, panels). Lanes between the last token and the width get zeros."""
    tokens, features = f.integer("tokens"), f.integer("features")
    rows, panels = f.pointer("rows"), f.pointer("panels")
    with _blocks(tokens, features) as (panel, held, first, count):
        block = panels + (panel * features + first) * PANEL
        with loop(held - remainder(held, _SIDE), width_of(panel, tokens, cpu), _SIDE) as token, loop(count) as row:
            block[row * PANEL + token] = splat(0.0, _SIDE)
        invoke(transpose_routine(), rows + panel * PANEL * features + first, features, block, PANEL, held, count)


@kernel("from_panels")
def from_panels_kernel(f: Function) -> None:
    """(tokens, features, start, stored, panels, rows): the features from `start`, of the `stored` in a panel."""
    tokens, features, start, stored = f.integers("tokens", "features", "start", "stored")
    panels, rows = f.pointer("panels"), f.pointer("rows")
    with _blocks(tokens, features) as (panel, held, first, count):
        block = panels + (panel * stored + start + first) * PANEL
        with loop(0, count, PANEL) as done:  # in squares, so that both sides use whole cache lines
            result = rows + panel * PANEL * features + first + done
            part = smaller(count - done, PANEL)
            invoke(transpose_routine(), block + done * PANEL, PANEL, result, features, part, held)


@kernel("transpose_block")
def transpose_routine(f: Function) -> None:
    """(source, source stride, result, result stride, rows, columns). It touches nothing outside either matrix."""
    source, source_stride = f.pointer("source"), f.integer("source_stride")
    result, result_stride = f.pointer("result"), f.integer("result_stride")
    rows, columns = f.integer("rows"), f.integer("columns")
    whole_rows, whole_columns = (let(size - remainder(size, _SIDE)) for size in (rows, columns))

    def one_by_one(row: Expr, first_column: Index) -> None:
        with loop(first_column, columns) as column:
            result[column * result_stride + row] = source[row * source_stride + column]

    with loop(0, whole_columns, _SIDE) as column, loop(0, whole_rows, _SIDE) as row:
        square = [let(source.load((row + r) * source_stride + column, _SIDE)) for r in range(_SIDE)]
        for c, vector in enumerate(_transposed(square)):
            result[(column + c) * result_stride + row] = vector
    with loop(whole_rows) as row:
        one_by_one(row, whole_columns)
    with loop(whole_rows, rows) as row:
        one_by_one(row, 0)


def _transposed(square: Sequence[Expr]) -> list[Expr]:
    vectors = list(square)
    for distance, *picks in _ROUNDS:
        for first in (at for at in range(_SIDE) if not at & distance):
            pair = [vectors[first], vectors[first + distance]]
            vectors[first], vectors[first + distance] = (let(tirx.Shuffle(pair, list(pick))) for pick in picks)
    return [vectors[at] for at in _ORDER]


@contextmanager
def _blocks(tokens: Expr, features: Expr) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
    """In parallel: a panel, its number of tokens, a first feature and a number of features."""
    parts = let(ceil_div(features, _FEATURES_PER_TASK))
    with parallel(ceil_div(tokens, PANEL) * parts) as task:
        panel, first = let(divide(task, parts)), let(remainder(task, parts) * _FEATURES_PER_TASK)
        held = let(smaller(tokens - panel * PANEL, PANEL))
        yield panel, held, first, let(smaller(features - first, _FEATURES_PER_TASK))
