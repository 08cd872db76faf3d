"""Reductions, running totals and ranking."""

import functools
from collections.abc import Sequence

import numpy as np
from tvm import relax, te, tirx

from sparsec.frontend.onnx.axes import flags_of, normalised, without_flagged
from sparsec.frontend.onnx.graph import Graph, select_entry
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.operators.slicing import flip, padded, part
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import all_of, any_of, choose, equal, expression, product, same, spell
from sparsec.frontend.onnx.values import Symbolic, Value, dense, dtype_of, is_constant, is_float, symbolic

_LONGEST_NARROW = 2**31 - 1
_KINDS = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")


@operator(*(f"Reduce{kind}" for kind in _KINDS))
def reduce(node: Node) -> Value:
    graph, value, shape = node.graph, node.value(0), node.shape(0)
    axes = node.sizes(1, "axes", [])
    if not axes and not node.attribute("noop_with_empty_axes", 0):
        axes = list(range(len(shape)))
    flags = flags_of(graph, axes, len(shape))
    keep = bool(node.attribute("keepdims", 1))
    kind = node.type.removeprefix("Reduce")
    if all(isinstance(flag, bool) for flag in flags):
        return _compose(graph, kind, value, [axis for axis, flag in enumerate(flags) if flag], keep)
    # Each axis becomes a kept one and a reduced one, of which running decides which has length 1.
    kept = graph.settle([choose(flag, 1, size) for flag, size in zip(flags, shape, strict=True)])
    pairs = [n for flag, size, left in zip(flags, shape, kept, strict=True) for n in (left, choose(flag, size, 1))]
    result = _compose(graph, kind, graph.reshape(value, pairs), list(range(1, len(pairs), 2)), False)
    return result if keep else graph.reshape(result, without_flagged(shape, flags, len(axes)))


def _compose(graph: Graph, kind: str, value: Value, axes: Sequence[int], keep: bool) -> Value:
    dtype = dtype_of(value)
    if kind in ("Sum", "Prod", "Max", "Min") or (kind == "Mean" and is_float(value)):
        return _basic(graph, kind.lower(), value, axes, keep)
    if kind in ("L1", "SumSquare"):
        terms = graph.apply("abs", value) if kind == "L1" else graph.apply("multiply", value, value)
        return _basic(graph, "sum", terms, axes, keep)
    if not is_float(value):
        return graph.cast(_compose(graph, kind, graph.cast(value, "float64"), axes, keep), dtype)
    if kind == "L2":
        return graph.apply("sqrt", _compose(graph, "SumSquare", value, axes, keep))
    if kind == "LogSum":
        return graph.apply("log", _basic(graph, "sum", value, axes, keep))
    peak = _basic(graph, "max", value, axes, True)
    peak = graph.apply("where", graph.apply("less", graph.apply("abs", peak), np.inf), peak, 0)
    total = _compose(graph, "LogSum", graph.apply("exp", graph.apply("subtract", value, peak)), axes, keep)
    return graph.apply("add", total, graph.reshape(peak, graph.shape(total)))


def _basic(graph: Graph, name: str, value: Value, axes: Sequence[int], keep: bool) -> Value:
    dtype, shape = dtype_of(value), graph.shape(value)
    result = [1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes]
    if not axes:
        return value
    if dtype == "bool":
        return graph.cast(_basic(graph, name, graph.cast(value, "uint8"), axes, keep), "bool")
    if any(same(shape[axis], 0) for axis in axes):
        return graph.broadcast_to(_of_nothing(name, dtype), result)
    if is_constant(value):
        return np.asarray(getattr(np, name)(dense(value), tuple(axes), keepdims=keep), dtype)
    if isinstance(value, Symbolic) and len(shape) == 1 and name != "mean":
        combine = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}[name]
        entries = [symbolic([entry], result, dtype) for entry in value.sizes]
        return functools.reduce(functools.partial(graph.apply, combine), entries)
    return graph.emit(getattr(relax.op, name)(graph.tensor(value), list(axes), keep))


def _of_nothing(name: str, dtype: str) -> np.ndarray:
    if name in ("sum", "prod", "mean"):
        return np.array({"sum": 0, "prod": 1, "mean": np.nan}[name], dtype)
    low, high = (-np.inf, np.inf) if dtype.startswith("float") else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array(low if name == "max" else high, dtype)


@operator("ArgMax", "ArgMin")
def position_of_extreme(node: Node) -> Value:
    graph, axis, shape = node.graph, node.axis(0), node.shape(0)
    graph.facts.require(shape[axis] >= 1, "an axis that is not empty")
    extreme = graph.tensor(_basic(graph, node.type[3:].lower(), node.value(0), [axis], True))
    last = node.attribute("select_last_index", 0)
    # AVX2 has no minimum of int64.
    kind = "int32" if not isinstance(shape[axis], int) or shape[axis] <= _LONGEST_NARROW else "int64"
    graph.facts.require(kind == "int64" or shape[axis] <= _LONGEST_NARROW, "a dynamic axis of fewer than 2³¹ entries")

    def element(index: list[tirx.Expr], source: te.Tensor, best: te.Tensor) -> tirx.Expr:
        along = te.reduce_axis((0, source.shape[axis]))
        entry = source(*index[:axis], along, *index[axis + 1 :])
        found = any_of([equal(entry, best(*index)), is_float(extreme) and tirx.isnan(entry)])
        place, other = (expression(at).astype(kind) for at in (along.var, 0 if last else source.shape[axis] - 1))
        return (te.max if last else te.min)(tirx.Select(found, place, other), axis=along)

    result = graph.cast(
        graph.generate(node.type.lower(), graph.shape(extreme), element, node.tensor(0), extreme), "int64"
    )
    return result if node.attribute("keepdims", 1) else graph.reshape(result, shape[:axis] + shape[axis + 1 :])


@operator("CumSum", "CumProd")
def running_total(node: Node) -> Value:
    graph, value, shape = node.graph, node.value(0), node.shape(0)
    (axis,) = normalised(graph, node.sizes(1), len(shape))
    if not isinstance(axis, int):
        outer = product(choose(axis > position, size, 1) for position, size in enumerate(shape))
        inner = product(choose(axis < position, size, 1) for position, size in enumerate(shape))
        value, axis = graph.reshape(value, [outer, select_entry(shape, axis), inner]), 1
    if node.attribute("reverse", 0):
        value = flip(graph, value, axis)
    if node.attribute("exclusive", 0):
        sizes = graph.shape(value)
        before = [int(position == axis) for position in range(len(sizes))]
        first = np.array(node.type == "CumProd", node.dtype(0))
        value = part(graph, padded(graph, value, before, [0] * len(sizes), "constant", first), axis, 0, sizes[axis])
    if is_constant(value):
        value = getattr(np, node.type.lower())(dense(value), axis, node.dtype(0))
    else:
        value = graph.emit(getattr(relax.op, node.type.lower())(graph.tensor(value), axis, node.dtype(0)))
    return graph.reshape(flip(graph, value, axis) if node.attribute("reverse", 0) else value, shape)


@operator("TopK")
def top_k(node: Node) -> Value:
    graph, axis = node.graph, node.axis(-1)
    (count,), size = node.sizes(1, "k"), node.shape(0)[axis]
    graph.facts.require(all_of([count >= 0, count <= size]), f"a k from 0 to {spell(size)}")
    largest = bool(node.attribute("largest", 1))
    if isinstance(count, int) and count > 0:
        both = graph.emit(relax.op.topk(node.tensor(0), count, axis, "both", largest, "int64"))
        return [graph.emit(relax.TupleGetItem(both, index)) for index in (0, 1)]
    order = part(graph, graph.emit(relax.op.argsort(node.tensor(0), axis, largest, "int64")), axis, 0, count)
    return node.convert("GatherElements", node.value(0), order, axis=axis), order
