"""Recognise a contiguous, fixed range of one axis, whether a slice or a split gave it."""

from dataclasses import dataclass

from tvm import relax, tirx

from sparsec.ir import shape_of
from sparsec.passes.graph import Graph
from sparsec.passes.shapes import is_float_tensor, same_size


@dataclass(frozen=True, eq=False)
class Part:
    source: relax.Expr
    axis: int
    start: int


def sliced_axis(graph: Graph, var: relax.Expr) -> Part | None:
    value = graph.value(var)
    if isinstance(value, relax.TupleGetItem) and graph.operator(value.tuple_value) == "split":
        return _split_part(graph, value.tuple_value, value.index) if is_float_tensor(var) else None
    if graph.operator(var) == "strided_slice" and is_float_tensor(var):
        return _slice_part(graph, var)
    return None


def _split_part(graph: Graph, split: relax.Expr, number: int) -> Part | None:
    source = graph.arguments(split)[0]
    axis = graph.attributes(split).axis % source.ty.ndim
    sizes = [field.shape.values[axis] for field in split.ty.fields]
    if not all(isinstance(size, tirx.IntImm) for size in sizes):
        return None
    return Part(source, axis, sum(int(size) for size in sizes[:number]))


def _slice_part(graph: Graph, var: relax.Expr) -> Part | None:
    source, *tuples = graph.arguments(var)
    if not all(isinstance(argument, relax.Tuple) for argument in tuples):
        return None
    axes, starts, _, *strides = (list(argument.fields) for argument in tuples)
    if not all(isinstance(number, tirx.IntImm) for numbers in (axes, starts, *strides) for number in numbers):
        return None
    before, after = shape_of(source), shape_of(var)
    pairs = ((int(axis) % len(before), int(start)) for axis, start in zip(axes, starts, strict=True))
    cut = [(axis, start) for axis, start in pairs if not same_size(before[axis], after[axis])]
    if len(cut) != 1 or any(int(stride) != 1 for numbers in strides for stride in numbers):
        return None
    axis, start = cut[0]
    size = before[axis]
    return Part(source, axis, slice(start, None).indices(size)[0]) if isinstance(size, int) else None
