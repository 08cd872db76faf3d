"""Branches and loops that are decided when running."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax, tirx

from sparsec import ir
from sparsec.errors import ModelError, UnsupportedError
from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.operators.slicing import part
from sparsec.frontend.onnx.sizes import equal, expression, same, unequal
from sparsec.frontend.onnx.values import Value, dtype_of
from sparsec.ir import Size
from sparsec.ops.loops import Loop, LoopEnd, LoopSteps, LoopValue

Shape = Sequence[Size | None]  # None for a size that only running tells
Step = Callable[[Size, list[Value]], Sequence[Value]]  # to the next carried values, then a row of each stack


class RanksDiffer(Exception):
    """No one tensor type fits both branches."""


def either(
    graph: Graph, flag: tirx.Expr, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
) -> list[Value]:
    """The results of one function or the other, as the size `flag` is or is not 0."""
    branches, results = [], []
    for body, skipped in ((then, equal(flag, 0)), (otherwise, unequal(flag, 0))):
        with graph.branch(skipped) as branch:
            results.append([graph.tensor(value) for value in body()])
            branch.result = graph.emit(relax.Tuple(results[-1]))
        branches.append(branch)
    if [dtype_of(tensor) for tensor in results[0]] != [dtype_of(tensor) for tensor in results[1]]:
        raise ModelError("has branches whose outputs differ in number or type")
    if any(first.ty.ndim != second.ty.ndim for first, second in zip(*results, strict=True)):
        raise RanksDiffer
    chosen = graph.emit(relax.If(unequal(flag, 0), *(branch.expression for branch in branches)))
    return [
        _sized(graph, relax.TupleGetItem(chosen, index), _agreed(ir.shape_of(first), ir.shape_of(second)))
        for index, (first, second) in enumerate(zip(*results, strict=True))
    ]


def repeat(graph: Graph, count: Size, initial: Sequence[Value], step: Step, conditional: bool = False) -> list[Value]:
    """The last carried values, then the stacks. If conditional, the first carried value says whether to go on."""
    (count,), tensors = graph.settle([count]), [graph.tensor(value) for value in initial]
    start = graph.emit(ir.call(Loop(conditional), [relax.prim_value(expression(count)), *tensors], _handle()))
    shapes: list[Shape] = [graph.shape(tensor) for tensor in tensors]
    while True:  # a size that the body changes is left open, and the body is imported again
        known = graph.facts.mark()
        with graph.branch(equal(count, 0)) as branch:
            carried = [_value(graph, start, *entry) for entry in zip(range(len(shapes)), shapes, tensors, strict=True)]
            results = [graph.tensor(value) for value in step(_steps(graph, start), carried)]
            branch.result = graph.emit(ir.call(LoopEnd(), results, _handle()))
            agreed = [_kept(graph, *entry) for entry in zip(shapes, carried, results, strict=False)]
        if _open_sizes(agreed) == _open_sizes(shapes):
            break
        shapes = list(agreed)
        graph.facts.forget_since(known)

    end = graph.emit(relax.If(start, branch.expression, start))
    values = [_value(graph, end, *entry) for entry in zip(range(len(shapes)), shapes, tensors, strict=True)]
    for index, row in list(enumerate(results))[len(shapes) :]:
        if any(graph.facts.is_newer(size, known) for size in ir.shape_of(row)):
            raise UnsupportedError("stacks an output whose shape may change from step to step")
        stack = _value(graph, end, index, [count, *ir.shape_of(row)], row)
        values.append(part(graph, stack, 0, 0, _steps(graph, end)) if conditional else stack)
    return values


def _kept(graph: Graph, shape: Shape, before: relax.Expr, after: relax.Expr) -> Shape:
    """The shape, less the sizes that a step changes."""
    if (before.ty.ndim, dtype_of(before)) != (after.ty.ndim, dtype_of(after)):
        raise UnsupportedError("carries a value whose rank or type changes from step to step")
    agreed = _agreed(graph.shape(before), graph.shape(after))
    return [None if kept is None else size for size, kept in zip(shape, agreed, strict=True)]


def _agreed(first: Sequence[Size], second: Sequence[Size]) -> Shape:
    return [one if same(one, other) else None for one, other in zip(first, second, strict=True)]


def _open_sizes(shapes: Sequence[Shape]) -> int:
    return sum(size is None for shape in shapes for size in shape)


def _sized(graph: Graph, tensor: relax.Expr, shape: Shape) -> relax.Expr:
    tensor = graph.emit(tensor)
    sizes = [graph.facts.variable("measured", measured=True) if size is None else expression(size) for size in shape]
    return graph.builder.match_cast(tensor, relax.TensorType(sizes, dtype_of(tensor)))


def _value(graph: Graph, loop: relax.Expr, index: int, shape: Shape, like: relax.Expr) -> relax.Expr:
    kind = relax.TensorType(ndim=len(shape), dtype=dtype_of(like))
    return _sized(graph, ir.call(LoopValue(index), [loop], kind), shape)


def _steps(graph: Graph, loop: relax.Expr) -> tirx.Var:
    steps = graph.facts.variable("step", measured=True)
    graph.builder.match_cast(
        graph.emit(ir.call(LoopSteps(), [loop], relax.ShapeType(ndim=1))), relax.ShapeType([steps])
    )
    return steps


def _handle() -> Any:
    return relax.TensorType([], "bool")
