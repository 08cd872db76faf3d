"""Recognise a rotary embedding, of whole heads or their first features, whose pairs are halves or neighbours.

Exporters spell it in many ways. Instead of knowing each, work out what every feature of a head is made of.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
from tvm import relax

from sparsec import ir
from sparsec.ir import Size, shape_of
from sparsec.passes.graph import Graph, Var
from sparsec.passes.shapes import is_float_tensor, is_view, reshaped, same_shape, same_size
from sparsec.passes.slices import fixed_spans, sliced_axis

_LEADING = 3  # the batch, and the heads and the tokens in either order. A head's features may have several axes


@dataclass(frozen=True, eq=False)
class _Term:
    """One feature of a tensor, perhaps times one entry of a table."""

    tensor: relax.Expr
    feature: int
    sign: int = 1
    table: relax.Expr | None = None
    entry: int = 0


@dataclass(frozen=True, eq=False)
class _Table:
    tensor: relax.Expr
    entries: np.ndarray  # for each rotated feature
    signs: np.ndarray


@dataclass(frozen=True, eq=False)
class Rotation:
    source: relax.Expr  # with the leading axes of the result
    start: int  # the head's first feature in it
    interleaved: bool
    cos: _Table
    sin: _Table

    @property
    def width(self) -> int:
        return len(self.cos.entries)

    def tables(self, graph: Graph, head_axis: int, batch: Size, tokens: Size, before: Var) -> tuple[relax.Expr, ...]:
        """As [batch, tokens, width]."""
        tables = []
        for table in (self.cos, self.sin):
            shape = _padded(table.tensor)
            entries = math.prod(shape[_LEADING:])
            tensor = reshaped(graph, table.tensor, [shape[0], shape[_LEADING - head_axis], entries], before)
            if not np.array_equal(table.entries, np.arange(entries)):
                tensor = graph.emit(relax.op.take(tensor, ir.constant(table.entries), 2), before)
            if (table.signs < 0).any():
                tensor = graph.emit(relax.op.multiply(tensor, ir.constant(table.signs.astype(np.float32))), before)
            if not same_shape(shape_of(tensor), [batch, tokens, self.width]):
                tensor = graph.emit(relax.op.broadcast_to(tensor, [batch, tokens, self.width]), before)
            tables.append(tensor)
        return tuple(tables)


def find_rotation(graph: Graph, var: relax.Expr, head_axis: int) -> Rotation | None:
    """`var` has four axes, the last being a head's features."""
    sums = list(_features(graph, var, adds=True))
    width = next((at for at, terms in enumerate(sums) if len(terms) != 2), len(sums))
    if not width or width % 2 or any(len(terms) != 1 or terms[0].sign < 0 for terms in sums[width:]):
        return None
    moved: dict[relax.Expr, np.ndarray] = {}
    readings = [
        [found for term in terms for found in _products(graph, term, head_axis, moved)] for terms in sums[:width]
    ]
    for source in dict.fromkeys(term.tensor for term in readings[0]):
        pairs = [[term for term in terms if term.tensor.same_as(source)] for terms in readings]
        rest = [terms[0] for terms in sums[width:]]
        if all(len(pair) == 2 for pair in pairs) and (rotation := _as_rotation(pairs, rest)):
            return rotation
    return None


def _as_rotation(pairs: Sequence[Sequence[_Term]], rest: Sequence[_Term]) -> Rotation | None:
    width, source, start = len(pairs), pairs[0][0].tensor, min(term.feature for term in pairs[0])
    if not all(term.tensor.same_as(source) and term.feature == start + at for at, term in enumerate(rest, width)):
        return None
    own = np.arange(width)
    straight, turned = zip(
        *(sorted(pair, key=lambda t: t.feature != start + at) for at, pair in enumerate(pairs)), strict=True
    )
    for interleaved, partners in ((False, (own + width // 2) % width), (True, own ^ 1)):
        if [term.feature - start for term in (*straight, *turned)] == [*own, *partners]:
            cos, sin = _table(straight, np.ones(width)), _table(turned, np.sign(own - partners))
            return Rotation(source, start, interleaved, cos, sin) if cos and sin else None
    return None


def _table(terms: Sequence[_Term], signs: np.ndarray) -> _Table | None:
    """The kernel applies these signs itself."""
    table = terms[0].table
    if table is None or not all(table.same_as(term.table) for term in terms):
        return None
    return _Table(table, np.array([term.entry for term in terms]), signs * [term.sign for term in terms])


def _products(graph: Graph, term: _Term, head_axis: int, moved: dict[relax.Expr, np.ndarray]) -> Iterator[_Term]:
    """The ways to read a feature of a product as a head's feature times an entry that all heads share."""
    shape = shape_of(term.tensor)
    for data, table in permutations(graph.arguments(term.tensor)) if graph.operator(term.tensor) == "multiply" else ():
        if not (is_float_tensor(data) and is_float_tensor(table) and same_shape(shape_of(data), shape)):
            continue
        own = _padded(table)
        if same_shape(own[_LEADING:], shape[_LEADING:]) and same_size(own[head_axis], 1):
            if data not in moved:
                moved[data] = _features(graph, data, adds=False).ravel()
            (found,) = moved[data][term.feature]
            yield replace(found, sign=found.sign * term.sign, table=table, entry=term.feature)


def _features(graph: Graph, var: relax.Expr, adds: bool) -> np.ndarray:
    """An array over the axes of a head's features, with the list of terms that each is the sum of."""
    shape, operator = shape_of(var), graph.operator(var)

    def of(tensor: relax.Expr) -> np.ndarray:
        return _features(graph, tensor, adds)

    if cut := _cut(graph, var):
        if _has_heads_of(cut[0], var):
            return of(cut[0])[cut[1]]
    elif operator == "concat" and isinstance(parts := graph.arguments(var)[0], relax.Tuple):
        if (axis := int(graph.attributes(var).axis) % len(shape)) >= _LEADING:
            return np.concatenate([of(part) for part in parts.fields], axis - _LEADING)
    elif operator == "negative":
        return _negated(of(graph.arguments(var)[0]))
    elif is_view(graph, var) and _has_heads_of(graph.arguments(var)[0], var):
        return of(graph.arguments(var)[0]).reshape(shape[_LEADING:])
    elif operator == "take" and _has_heads_of(graph.arguments(var)[0], var):
        (source, indices), axis = graph.arguments(var), int(graph.attributes(var).axis)
        if (chosen := ir.array_of(indices)) is not None and (axis := axis % source.ty.ndim) >= _LEADING:
            if ((-shape_of(source)[axis] <= chosen) & (chosen < shape_of(source)[axis])).all():
                return of(source).take(chosen, axis - _LEADING)
    elif adds and operator in ("add", "subtract"):
        left, right = graph.arguments(var)
        if all(_has_heads_of(side, var) and same_shape(shape_of(side), shape) for side in (left, right)):
            if not any(graph.operator(side) in ("add", "subtract") for side in (left, right)):
                return of(left) + (of(right) if operator == "add" else _negated(of(right)))
    features = np.empty(math.prod(shape[_LEADING:]), object)
    for at in range(features.size):
        features[at] = [_Term(var, at)]
    return features.reshape(shape[_LEADING:])


def _negated(features: np.ndarray) -> np.ndarray:
    return np.frompyfunc(lambda terms: [replace(term, sign=-term.sign) for term in terms], 1, 1)(features)


def _cut(graph: Graph, var: relax.Expr) -> tuple[relax.Expr, tuple[slice, ...]] | None:
    """The tensor that it is a slice of, along the features alone."""
    if (part := sliced_axis(graph, var)) and part.axis >= _LEADING:
        span = slice(part.start, part.start + shape_of(var)[part.axis])
        return part.source, (*[slice(None)] * (part.axis - _LEADING), span)
    spans = fixed_spans(graph, var)
    if not spans or min(spans) < _LEADING or any(span.stop is None for span in spans.values()):
        return None
    return graph.arguments(var)[0], tuple(spans.get(axis, slice(None)) for axis in range(_LEADING, var.ty.ndim))


def _has_heads_of(tensor: relax.Expr, var: relax.Expr) -> bool:
    shape = shape_of(tensor) if is_float_tensor(tensor) else []
    fixed = len(shape) > _LEADING and all(isinstance(size, int) for size in shape[_LEADING:])
    return fixed and same_shape(shape[:_LEADING], shape_of(var)[:_LEADING])


def _padded(table: relax.Expr) -> list[Size]:
    return [1] * (_LEADING + 1 - table.ty.ndim) + shape_of(table)
