"""Recognise a rotary embedding that pairs the two halves of each head."""

from dataclasses import dataclass
from itertools import permutations

from tvm import relax

from sparsec.ir import shape_of
from sparsec.passes.graph import Graph, Var
from sparsec.passes.shapes import is_float_tensor, reshaped, same_shape, same_size
from sparsec.passes.slices import sliced_axis


@dataclass(frozen=True, eq=False)
class Rotation:
    source: relax.Expr  # [batch, heads, tokens, size]
    cos: relax.Expr
    sin: relax.Expr
    halves: bool  # whether the tables hold half a head, which serves for both

    def tables(self, graph: Graph, before: Var) -> tuple[relax.Expr, ...]:
        """As [batch, tokens, size]."""
        batch, _, tokens, size = shape_of(self.source)
        tables = []
        for table in (self.cos, self.sin):
            shape = [1, 1, 1, *shape_of(table)][-4:]
            table = reshaped(graph, table, [shape[0], *shape[2:]], before)
            if self.halves:
                table = graph.emit(relax.op.concat([table, table], 2), before)
            if not same_shape(shape_of(table), [batch, tokens, size]):
                table = graph.emit(relax.op.broadcast_to(table, [batch, tokens, size]), before)
            tables.append(table)
        return tuple(tables)


def find_rotation(graph: Graph, var: relax.Expr) -> Rotation | None:
    rotation = (_of_whole_heads(graph, var) or _of_halves(graph, var)) if var.ty.ndim == 4 else None
    if not rotation or not same_shape(shape_of(rotation.source), shape_of(var)):
        return None
    width = shape_of(var)[-1] // (1 + rotation.halves)
    for table in (rotation.cos, rotation.sin):
        shape = [1, 1, 1, *shape_of(table)] if is_float_tensor(table) else None
        if not shape or not same_size(shape[-3], 1) or not same_size(shape[-1], width):
            return None
    return rotation


def _of_whole_heads(graph: Graph, var: relax.Expr) -> Rotation | None:
    """x * cos + concat(-second, first) * sin"""
    for straight, turned in _either_way(graph, var, "add"):
        for source, cos in _either_way(graph, straight, "multiply"):
            for swapped, sin in _either_way(graph, turned, "multiply"):
                negated, first = _joined(graph, swapped) or (None, None)
                if graph.operator(negated) == "negative":
                    whole = _whole(graph, first, graph.arguments(negated)[0])
                    if whole is not None and whole.same_as(source):
                        return Rotation(source, cos, sin, halves=False)
    return None


def _of_halves(graph: Graph, var: relax.Expr) -> Rotation | None:
    """concat(first * cos - second * sin, first * sin + second * cos)"""
    real, imaginary = _joined(graph, var) or (None, None)
    if graph.operator(real) != "subtract" or graph.operator(imaginary) != "add":
        return None
    terms = {frozenset(graph.arguments(t)) for t in graph.arguments(imaginary) if graph.operator(t) == "multiply"}
    for first, cos in _either_way(graph, graph.arguments(real)[0], "multiply"):
        for second, sin in _either_way(graph, graph.arguments(real)[1], "multiply"):
            whole = _whole(graph, first, second)
            if whole is not None and terms == {frozenset((first, sin)), frozenset((second, cos))}:
                return Rotation(whole, cos, sin, halves=True)
    return None


def _either_way(graph: Graph, var: relax.Expr, operator: str) -> list[tuple[relax.Expr, ...]]:
    return list(permutations(graph.arguments(var))) if graph.operator(var) == operator else []


def _joined(graph: Graph, var: relax.Expr) -> list[relax.Expr]:
    """The two parts of a concatenation along the last axis."""
    if graph.operator(var) != "concat" or int(graph.attributes(var).axis) % var.ty.ndim != var.ty.ndim - 1:
        return []
    parts = graph.arguments(var)[0]
    return list(parts.fields) if isinstance(parts, relax.Tuple) and len(parts.fields) == 2 else []


def _whole(graph: Graph, first: relax.Expr, second: relax.Expr) -> relax.Expr | None:
    """The tensor whose last axis has these halves."""
    one, other = sliced_axis(graph, first), sliced_axis(graph, second)
    if not one or not other or not one.source.same_as(other.source) or not one.axis == other.axis == 3:
        return None
    half = other.start
    sizes = [shape_of(tensor)[-1] for tensor in (first, second, one.source)]
    return one.source if one.start == 0 and same_shape(sizes, [half, half, 2 * half]) else None
