"""Recognise a contiguous, fixed range of one axis, whether a slice or a split gave it."""

from dataclasses import dataclass
from typing import Any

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


def fixed_spans(graph: Graph, var: relax.Expr) -> dict[int, slice] | None:
    """By axis, if it is a strided slice whose starts and steps are numbers. An end that is not one is left open."""
    if graph.operator(var) != "strided_slice":
        return None
    source, *tuples = graph.arguments(var)
    if not all(isinstance(argument, relax.Tuple) for argument in tuples):
        return None
    axes, starts, ends, *steps = ([_number(field) for field in argument.fields] for argument in tuples)
    if any(None in numbers for numbers in (axes, starts, *steps)):
        return None
    return {axis % source.ty.ndim: slice(*limits) for axis, *limits in zip(axes, starts, ends, *steps, strict=True)}


def _number(value: relax.Expr) -> Any:
    return int(value) if isinstance(value, tirx.IntImm) else None


def _slice_part(graph: Graph, var: relax.Expr) -> Part | None:
    source, spans = graph.arguments(var)[0], fixed_spans(graph, var) or {}
    before, after = shape_of(source), shape_of(var)
    cut = [axis for axis in spans if not same_size(before[axis], after[axis])]
    if len(cut) != 1 or any(span.step not in (None, 1) for span in spans.values()):
        return None
    size = before[cut[0]]
    return Part(source, cut[0], spans[cut[0]].indices(size)[0]) if isinstance(size, int) else None
