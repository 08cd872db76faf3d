"""Reductions, softmax and norms along the last axis of an fp32 matrix. A warp or a block takes each row."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import inf

from tvm import tirx

from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.device import WARP, blocks_of, split, wide
from sparsec.schedules.tir import Expr

_WARP_ROWS = 4  # in a block
_LONGEST_FOR_A_WARP = 2048
_BLOCK_THREADS = 512
_FOLDS = {"sum": (0.0, operator.add), "mean": (0.0, operator.add), "max": (-inf, tirx.max), "min": (inf, tirx.min)}


@dataclass(frozen=True)
class _Row:
    """As one of the threads that share it sees it."""

    number: Expr
    width: Expr
    thread: Expr
    threads: int

    def each(self, act: Callable[[Expr, Expr], None]) -> None:
        """Calls `act` with a column, and with that element's place in the matrix."""
        with tir.loop(self.thread, self.width, self.threads) as column:
            act(column, tir.let(self.number * self.width + column))

    def fold(self, kind: str, element: Callable[[Expr], Expr]) -> Expr:
        neutral, combine = _FOLDS[kind]
        part = device.registers(1)
        part[0] = device.real(neutral)
        self.each(lambda _, at: part.store(0, [combine(part[0], element(at))]))
        total = device.across_threads(part[0], self.thread, self.threads, combine)
        return tir.let(total / self.width.astype("float32")) if kind == "mean" else total


def _for_rows(rows: Expr, width: Expr, work: Callable[[_Row], None]) -> None:
    def by_warps() -> None:
        with device.launch(blocks_of(rows, _WARP_ROWS), _WARP_ROWS * WARP) as (block, thread):
            warp, lane = split(thread, WARP)
            with tir.when((row := tir.let(wide(block) * _WARP_ROWS + warp)) < rows):
                work(_Row(row, width, lane, WARP))

    def by_blocks() -> None:
        with device.launch(rows, _BLOCK_THREADS) as (block, thread):
            work(_Row(wide(block), width, thread, _BLOCK_THREADS))

    tir.either(width <= _LONGEST_FOR_A_WARP, by_warps, by_blocks)


@tir.kernel("row_{kind}")
def reduction(f: tir.Function, kind: str) -> None:
    x, rows, width, y = f.pointer("x"), f.integer("rows"), f.integer("width"), f.pointer("y")

    def work(row: _Row) -> None:
        total = row.fold(kind, lambda at: x[at])
        with tir.when(row.thread == 0):
            y[row.number] = total

    _for_rows(rows, width, work)


@cache
def softmax(logarithm: bool) -> tirx.PrimFunc:
    with tir.function("log_softmax" if logarithm else "softmax", "cuda") as f:
        x, rows, width, y = f.pointer("x"), f.integer("rows"), f.integer("width"), f.pointer("y")

        def work(row: _Row) -> None:
            top = row.fold("max", lambda at: x[at])
            mass = row.fold("sum", lambda at: device.exp(x[at] - top))

            def write(_: Expr, at: Expr) -> None:
                y[at] = x[at] - top - tirx.log(mass) if logarithm else device.exp(x[at] - top) / mass

            row.each(write)

        _for_rows(rows, width, work)
    return f.built


@tir.kernel("row_norm")
def norm(f: tir.Function, centred: bool, scaled: bool, shifted: bool, epsilon: float, channels: int = 0) -> None:
    x = f.pointer("x")
    gain = f.pointer("gain") if scaled else None
    shift = f.pointer("shift") if shifted else None
    rows, width, y = f.integer("rows"), f.integer("width"), f.pointer("y")

    def work(row: _Row) -> None:
        mean = row.fold("mean", lambda at: x[at]) if centred else device.real(0)
        factor = tir.let(1.0 / tirx.sqrt(row.fold("mean", lambda at: (x[at] - mean) * (x[at] - mean)) + epsilon))

        def write(column: Expr, at: Expr) -> None:
            place = tir.remainder(row.number, channels) if channels else column
            value = (x[at] - mean) * factor * (gain[place] if gain else 1.0)
            y[at] = value + shift[place] if shift else value

        row.each(write)

    _for_rows(rows, width, work)
