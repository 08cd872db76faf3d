"""Epilogue steps over whole rows, norms among them: a block for each token."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from sparsec.epilogues import Norm, Step
from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.access import BoundStep, bind_steps
from sparsec.schedules.cuda.device import WARP, Array, blocks_of, wide
from sparsec.schedules.tir import Expr

_MOST_WARPS = 8


def chain_function(steps: Sequence[Step], features: int, dtypes: Sequence[str], result: str) -> tirx.PrimFunc:
    """f(input, operands..., constants..., tokens, result). `dtypes` are those of the input and the operands."""
    with tir.function("chain", ([step.key for step in steps], features, tuple(dtypes), result, "cuda")) as function:
        source = device.argument(function, "source", dtypes[0])
        bound = bind_steps(function, steps, dtypes[1:])
        tokens = function.integer("tokens")
        array = device.argument(function, "result", result)
        threads = min(blocks_of(features, 2 * WARP * _width(features)), _MOST_WARPS) * WARP
        with device.launch(tokens, threads) as (token, thread):
            apply_chain(source, bound, features, array, token, thread, threads)
    return function.built


def _width(features: int) -> int:
    return 4 if features % 4 == 0 else 1


def apply_chain(
    source: Array, steps: Sequence[BoundStep], features: int, result: Array, token: Expr, thread: Expr, threads: int
) -> None:
    """One token, by a warp or a whole block. Each pass works the row out anew from cache, so any length will do."""
    width = _width(features)
    moments: list[tuple[Any, Expr]] = []

    def for_values(done: int, use: Callable[[list[Expr], Expr], None]) -> None:
        with device.loop(thread * width, features, threads * width) as feature:
            at = tir.let(wide(token) * features + feature)
            values, known = source.floats(at, width), iter(moments)
            for step in steps[:done]:
                if isinstance(step.step, Norm):
                    mean, factor = next(known)
                    values = [(value - mean) * factor for value in values]
                values = step.apply(values, feature, at)
            use(values, at)

    def average(done: int, term: Callable[[Expr], Expr]) -> Expr:
        total = device.zeros(1)

        def add(values: list[Expr], _: Expr) -> None:
            for value in values:
                total[0] += term(value)

        for_values(done, add)
        return tir.let(device.across_threads(total[0], thread, threads) / device.real(features))

    for done, step in enumerate(steps):
        if isinstance(norm := step.step, Norm):
            mean = average(done, lambda value: value) if norm.centred else device.real(0)
            square = average(done, lambda value, mean=mean: (value - mean) * (value - mean))  # type: ignore[misc]
            moments.append((mean, tir.let(device.real(1) / tirx.sqrt(square + device.real(norm.epsilon)))))
    for_values(len(steps), lambda values, at: result.store_floats(at, values))
