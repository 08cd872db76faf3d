"""Recognise an output that is one of the inputs with some tokens added."""

from collections.abc import Iterator
from dataclasses import dataclass

from tvm import relax

from sparsec import ir
from sparsec.ops.cache import WRITE_CACHE
from sparsec.passes.graph import Graph, Var
from sparsec.passes.shapes import is_float_tensor, is_view, same_shape


@dataclass(frozen=True, eq=False)
class Append:
    """Tensors are [batch, heads, tokens, size], and all but the input and the output are fp32."""

    input: Var
    output: Var
    joined: Var  # the output before any cast
    new: relax.Expr
    starts: relax.Expr | None  # where each sequence's new tokens go; None means after all of the past


def results_of(graph: Graph) -> tuple[Var, list[relax.Expr]] | None:
    """The block's last binding and its fields, if it is a tuple, as that of a function's outputs is."""
    last = [*graph][-1:]
    value = graph.value(last[0]) if last else None
    return (last[0], list(value.fields)) if isinstance(value, relax.Tuple) else None


def find_appends(graph: Graph, inputs: set[Var]) -> Iterator[Append]:
    _, outputs = results_of(graph) or (None, [])
    for output in outputs:
        joined = _origin(graph, output)
        if not (found := _parts(graph, joined)) or not is_float_tensor(joined) or joined.ty.ndim != 4:
            continue
        source = _origin(graph, found[0])
        if source in inputs and source.ty.ndim == 4 and ir.dtype_of(source) == ir.dtype_of(output):
            yield Append(source, output, joined, *found[1:])


def _origin(graph: Graph, tensor: relax.Expr) -> relax.Expr:
    """Before the casts, and the views that only say what a symbolic size is."""
    while graph.operator(tensor) == "astype" or (is_view(graph, tensor) and _keeps_shape(graph, tensor)):
        tensor = graph.arguments(tensor)[0]
    return tensor


def _keeps_shape(graph: Graph, view: Var) -> bool:
    own, other = ir.shape_of(view), ir.shape_of(graph.arguments(view)[0])
    return len(own) == len(other) == 4 and same_shape(own[1:3], other[1:3])


def _parts(graph: Graph, var: relax.Expr) -> tuple[relax.Expr, relax.Expr, relax.Expr | None] | None:
    if graph.operator(var) == "call_tir" and graph.arguments(var)[0].name_hint.startswith(WRITE_CACHE):
        past, new, starts = graph.arguments(var)[1].fields[:3]
        return past, new, starts
    if graph.operator(var) != "concat" or int(graph.attributes(var).axis) % 4 != 2:
        return None
    parts = graph.arguments(var)[0]
    return (parts[0], parts[1], None) if isinstance(parts, relax.Tuple) and len(parts.fields) == 2 else None
