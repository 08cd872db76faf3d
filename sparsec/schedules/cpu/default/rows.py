"""Reductions, softmax and norms along the last axis of an fp32 matrix."""

import operator
from collections.abc import Callable
from functools import cache, partial, reduce
from math import inf

from tvm import tirx

from sparsec.epilogues import functions
from sparsec.schedules import tir
from sparsec.schedules.cpu.default.evaluate import extreme, hold
from sparsec.schedules.cpu.default.work import spread
from sparsec.schedules.tir import Expr

Element = Callable[[Expr, int], Expr]  # from a position and a lane count

_CHAINS = 4  # independent sums, to hide the latency of an addition
_FOLDS: dict[str, tuple[float, Callable[[Expr, Expr], Expr]]] = {
    "sum": (0.0, operator.add),
    "mean": (0.0, operator.add),
    "max": (-inf, partial(extreme, largest=True)),
    "min": (inf, partial(extreme, largest=False)),
}
REDUCTIONS = tuple(_FOLDS)


@tir.kernel("row_{kind}")
def reduction(f: tir.Function, kind: str, lanes: int) -> None:
    x, rows, width, y = f.pointer("x"), f.integer("rows"), f.integer("width"), f.pointer("y")
    with spread(rows, rows * width) as row:
        y[row] = fold(kind, width, lanes, (x + row * width).load)


@cache
def softmax(logarithm: bool, lanes: int) -> tirx.PrimFunc:
    with tir.function("log_softmax" if logarithm else "softmax", lanes) as f:
        x, rows, width, y = f.pointer("x"), f.integer("rows"), f.integer("width"), f.pointer("y")
        with spread(rows, rows * width * 4) as row:
            source, target = x + row * width, y + row * width
            top = fold("max", width, lanes, source.load)
            if logarithm:
                shift = tir.let(_log_of_sum(source, target, width, top, lanes))
                with tir.loop(width) as at:
                    target[at] = source[at] - top - shift
            else:
                with tir.loop(width) as at:
                    target[at] = _power(source[at], top)
                factor = tir.let(1.0 / fold("sum", width, lanes, target.load))
                with tir.loop(width) as at:
                    target[at] = target[at] * factor
    return f.built


def _power(value: Expr, top: Expr) -> Expr:
    return functions.exp2_of_negative(tir.let((value - top) * functions.like(value, functions.LOG2_E)))


def _log_of_sum(source: tir.Pointer, target: tir.Pointer, width: Expr, top: Expr, lanes: int) -> Expr:
    """Each largest entry adds 1 to the sum. The first is left to log1p, or it would swamp small others."""

    def term(of_top: bool, at: Expr, count: int) -> Expr:
        value, highest = tir.let(source.load(at, count)), tir.splat(top, count)
        if not of_top:  # the memory would be idle during this pass
            tir.prefetch(source + width + at)
            tir.prefetch(target + at)
        other = tir.splat(0, count) if of_top else _power(value, highest)
        return tirx.Select(tirx.EQ(value, highest), tir.splat(of_top, count), other)

    ties, others = (fold("sum", width, lanes, partial(term, of_top)) for of_top in (True, False))
    return tirx.call_pure_extern("float32", "log1pf", ties - 1.0 + others)


@tir.kernel("row_norm")
def norm(
    f: tir.Function, centred: bool, scaled: bool, shifted: bool, epsilon: float, lanes: int, channels: int = 0
) -> None:
    """LayerNorm when centred, else RMSNorm. Two passes, since E[x²] - E[x]² loses precision.

    With `channels`, it is InstanceNorm: the rows take turns among so many gains and shifts.
    """
    x = f.pointer("x")
    gain = f.pointer("gain") if scaled else None
    shift = f.pointer("shift") if shifted else None
    rows, width, y = f.integer("rows"), f.integer("width"), f.pointer("y")
    with spread(rows, rows * width * 2) as row:
        source, target = x + row * width, y + row * width
        mean = fold("mean", width, lanes, source.load) if centred else tir.splat(0.0, 1)

        def square(at: Expr, count: int) -> Expr:
            deviation = tir.let(source.load(at, count) - tir.splat(mean, count))
            return deviation * deviation

        factor = tir.let(1.0 / tirx.sqrt(fold("mean", width, lanes, square) + epsilon))
        with tir.loop(width) as at:
            value = (source[at] - mean) * factor
            place = tir.remainder(row, channels) if channels else at
            value = value * gain[place] if gain else value
            target[at] = value + shift[place] if shift else value


def fold(kind: str, width: Expr, lanes: int, element: Element) -> Expr:
    neutral, combine = _FOLDS[kind]
    step = _CHAINS * lanes
    chained, vectored = tir.let(tir.divide(width, step) * step), tir.let(tir.divide(width, lanes) * lanes)
    chains = [tir.Register(tir.splat(neutral, lanes)) for _ in range(_CHAINS)]
    with tir.loop(0, chained, step) as at:
        for number, chain in enumerate(chains):
            chain.set(combine(chain.get(), element(at + number * lanes, lanes)))
    with tir.loop(chained, vectored, lanes) as at:
        chains[0].set(combine(chains[0].get(), element(at, lanes)))
    vector = hold(reduce(combine, [chain.get() for chain in chains]))
    for distance in (lanes >> shift for shift in range(1, lanes.bit_length())):
        vector = hold(combine(vector, tirx.Shuffle([vector], [lane ^ distance for lane in range(lanes)])))
    total = tir.Register(tirx.Shuffle([vector], [0]))
    with tir.loop(vectored, width) as at:
        total.set(combine(total.get(), element(at, 1)))
    return tir.let(total.get() / width.astype("float32") if kind == "mean" else total.get())
