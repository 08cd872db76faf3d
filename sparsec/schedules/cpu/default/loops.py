"""The default schedule: a formula as threaded loops whose innermost one is long and contiguous.

The statements are scalar. LLVM vectorises the inner loop, which covers every dtype and every remainder.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from math import inf, prod

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from sparsec.schedules import tir
from sparsec.schedules.cpu.default.evaluate import Evaluator, encode, storage_type
from sparsec.schedules.cpu.default.formula import Block, Tensor, substitute
from sparsec.schedules.cpu.default.work import larger, spread, unravel
from sparsec.schedules.tir import Expr, Index

Emit = Callable[[Evaluator, Tensor, Sequence[Sequence[int]]], None]  # given the runs of axes that one loop can walk

_CHUNK = 2048  # elements of the inner loop, so that a reduction's sums stay in L1
_FLOAT_LIMIT = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Loops:
    function: tirx.PrimFunc
    arguments: list[relax.Expr]


def schedule(result: Tensor, emit: Emit | None = None) -> Loops:
    """The kernel that stores `result`, evaluating in place every operand that is not in memory.

    Another target gives its own `emit`, which writes the loops.
    """
    cone = result.cone()
    inputs = [tensor for tensor in cone if tensor.stored is not None]
    sizes = [size for tensor in cone for size in (*tensor.shape, *tensor.sizes.values()) if not isinstance(size, int)]
    variables = list(dict.fromkeys(variable for size in sizes for variable in tirx.analysis.undefined_vars(size)))

    def declare(f: tir.Function) -> Evaluator:
        pointers = {tensor: f.pointer("x", storage_type(tensor.dtype)) for tensor in inputs}
        parameters = {variable: f.integer("size") for variable in variables}
        pointers[result] = f.pointer("y", storage_type(result.dtype))
        return Evaluator(pointers, parameters)

    if any(isinstance(size, int) and size == 0 for size in result.shape):
        with tir.function("nothing", result.dtype) as f:
            tir.let(f.pointer("y", storage_type(result.dtype)).address)
        return Loops(f.built, [])
    with tir.function("rehearsal", None) as f:
        runs = _contiguous_runs(declare(f), result)
    with tir.function("loops", None) as f:
        (emit or _emit)(declare(f), result, runs)
    symbol = tir.content_symbol("loops", f.built)
    return Loops(f.built.with_attr("global_symbol", symbol), [*(tensor.stored for tensor in inputs), *variables])


def _contiguous_runs(evaluator: Evaluator, result: Tensor) -> list[list[int]]:
    """Group the axes that one loop can walk, because every address and condition sees them as one number."""
    assert result.block
    axes = [axis for axis, size in enumerate(result.shape) if not (isinstance(size, int) and size == 1)]
    at = [tirx.Var("at", "int64") if axis in axes else tir.index(0) for axis in range(len(result.shape))]
    reduced = {axis.var: tirx.Var("reduced", "int64") for axis in result.block.reduced}
    evaluator.value(result.block.value, result, evaluator.variables(result, at) | reduced)
    found = evaluator.addresses + evaluator.coordinates
    uses = list({tvm_ffi.StructuralKey(use): use for use in found}.values())  # type: ignore[call-arg]
    analyzer = tvm.sym.Analyzer()
    runs: list[list[int]] = []
    for axis in axes:
        if runs:
            outer, inner = at[runs[-1][-1]], at[axis]
            merged = {outer: tir.index(0), inner: outer * tir.index(evaluator.size(result.shape[axis])) + inner}
            if all(analyzer.can_prove_equal(use, substitute(use, merged)) for use in uses):
                runs[-1].append(axis)
                continue
        runs.append([axis])
    return runs


def _emit(evaluator: Evaluator, result: Tensor, runs: Sequence[Sequence[int]]) -> None:
    assert result.block
    extents = [tir.let(prod(evaluator.size(result.shape[axis]) for axis in run)) for run in runs]
    *outer, height, width = [1] * (2 - len(extents)) + extents
    sizes = evaluator.variables(result, [0] * len(result.shape))
    depths = [evaluator.value(axis.dom.extent, result, sizes) for axis in result.block.reduced]
    rows = tir.let(larger(tir.divide(_CHUNK, larger(width, 1)), 1))
    grid = [*outer, tir.let(tir.ceil_div(height, rows)), tir.let(tir.ceil_div(width, _CHUNK))]
    work = prod(extents) * prod(_plain(depth) for depth in depths)
    with spread(
        prod(grid), work * (4 if any(t.block and t.block.divides_or_calls for t in result.cone()) else 1)
    ) as unit:
        *position, band, chunk = unravel(unit, grid)
        first = 0 if isinstance(width, int) and width <= _CHUNK else tir.let(chunk * _CHUNK)
        columns = width if isinstance(first, int) else tir.let(tir.smaller(width - first, _CHUNK))

        def indices(row: Index, column: Index) -> list[Index]:
            coordinates = [*position, row, first + column][-len(runs) :] if runs else []
            placed = {run[-1]: coordinate for run, coordinate in zip(runs, coordinates, strict=True)}
            return [placed.get(axis, 0) for axis in range(len(result.shape))]

        with tir.loop(band * rows, tir.smaller((band + 1) * rows, height)) as row:
            _emit_row(evaluator, result, depths, columns, lambda column: indices(row, column))


def _emit_row(
    evaluator: Evaluator, result: Tensor, depths: Sequence[Expr], columns: Index, indices: Callable[[Expr], list[Index]]
) -> None:
    assert result.block

    def sweep(value: Expr, reduced: dict[tirx.Var, Expr], start: Index = 0, end: Index = columns) -> None:
        with tir.loop(start, end) as column:
            at = indices(column)
            element = evaluator.branch().value(value, result, evaluator.variables(result, at) | reduced)
            evaluator.pointers[result][evaluator.offset(result, at)] = encode(element, result.dtype)

    if ends := _middle_of_row(result.block):
        corner = indices(tir.index(0))
        known = evaluator.variables(result, corner)
        low, high = (tir.index(evaluator.value(end, result, known)) - corner[-1] for end in ends)
        low = tir.let(tir.smaller(larger(low, 0), columns))
        high = tir.let(tir.smaller(larger(high, low), columns))
        _, middle, edge = result.block.value.args
        for value, start, end in ((edge, 0, low), (middle, low, high), (edge, high, columns)):
            sweep(value, {}, start, end)
        return
    if result.block.initial is not None:
        sweep(unbounded(result.block.initial), {})
    with ExitStack() as loops:
        sizes = evaluator.variables(result, [0] * len(result.shape))
        steps = {}
        for axis, depth in zip(result.block.reduced, depths, strict=True):
            start = tir.index(evaluator.value(axis.dom.min, result, sizes))
            steps[axis.var] = start + loops.enter_context(tir.loop(depth))
        sweep(result.block.value, steps)


def _middle_of_row(block: Block) -> tuple[Expr, Expr] | None:
    """The ends of a formula `middle if low <= column < high else edge`, whose parts can have a loop each."""
    value = block.value
    if not (block.axes and isinstance(value, tvm.ir.Call) and value.op.name.endswith(".if_then_else")):
        return None
    test, column = value.args[0], block.axes[-1]
    if not (isinstance(test, tirx.And) and isinstance(test.a, tirx.LE) and isinstance(test.b, tirx.LT)):
        return None
    ends = test.a.a, test.b.b
    varies = any(variable.same_as(column) for end in ends for variable in tirx.analysis.undefined_vars(end))
    return ends if test.a.b.same_as(column) and test.b.a.same_as(column) and not varies else None


def unbounded(initial: Expr) -> Expr:
    """TVM starts a maximum at the lowest finite number, which would hide an infinity."""
    if isinstance(initial, tirx.FloatImm) and abs(initial.value) >= _FLOAT_LIMIT:
        return tirx.FloatImm(str(initial.ty), inf if initial.value > 0 else -inf)
    return initial


def _plain(size: Expr) -> Index:
    return int(size) if isinstance(size, tirx.IntImm) else tir.index(size)
