"""Operators that make a tensor from sizes and scalars."""

import math

import numpy as np
from tvm import relax, te, tirx

from sparsec.errors import ModelError, UnsupportedError
from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.node import Node, from_front
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import choose, equal, expression, most, unequal
from sparsec.frontend.onnx.values import LARGEST_FOLDED, Value, dense, dtype_named, is_constant, is_float, sizes_in
from sparsec.ir import Size


@operator("Constant")
def constant(node: Node) -> Value:
    """Only function bodies still have these."""
    (name,) = (attribute.name for attribute in node.proto.attribute)
    dtype = {"value": None, "value_int": np.int64, "value_float": np.float32}
    if name.removesuffix("s") not in dtype:
        raise UnsupportedError(f"holds a {name}")
    return np.asarray(node.attribute(name), dtype[name.removesuffix("s")])


@operator("ConstantOfShape")
def constant_of_shape(node: Node) -> Value:
    return node.graph.broadcast_to(node.attribute("value", np.zeros(1, np.float32)).reshape(()), node.extents(0))


def count_up(graph: Graph, length: Size) -> Value:
    """The int64 vector 0, 1, ..., length - 1."""
    (length,) = graph.settle([length])
    if isinstance(length, int) and length <= LARGEST_FOLDED:
        return np.arange(length, dtype=np.int64)
    return graph.conform(graph.emit(relax.op.arange(0, expression(length), 1, "int64")), [length])


@operator("Range")
def range_(node: Node) -> Value:
    graph, dtype = node.graph, node.dtype(0)
    start, limit, step = values = [graph.reshape(_scalar(node, index), []) for index in range(3)]
    if not is_float(start) or all(sizes_in(value) is not None for value in values):
        (first,), (last,), (stride,) = map(graph.sizes, values)
        graph.facts.require(unequal(stride, 0), "a step other than 0")
        distance, pace = (choose(stride < 0, -size, size) for size in (last - first, stride))
        length = most((distance + pace - 1) // most(pace, 1), 0)
    elif all(map(is_constant, values)):
        length = max(math.ceil((dense(limit).item() - dense(start).item()) / dense(step).item()), 0)
    else:
        steps = graph.apply("ceil", graph.apply("divide", graph.apply("subtract", limit, start), step))
        length = most(graph.sizes(graph.cast(steps, "int64"))[0], 0)
    result = graph.cast(count_up(graph, length), dtype)
    if not (is_constant(step) and dense(step) == 1):
        result = graph.apply("multiply", result, step)
    return result if is_constant(start) and dense(start) == 0 else graph.apply("add", result, start)


def _scalar(node: Node, index: int) -> Value:
    for size in node.shape(index):
        node.graph.facts.unify(size, 1, f"a single number in {node.proto.input[index]!r}")
    return node.value(index)


@operator("EyeLike")
def eye_like(node: Node) -> Value:
    dtype = dtype_named(node.attribute("dtype")) if node.attribute("dtype", 0) else node.dtype(0)
    if node.rank(0) != 2:
        raise ModelError("needs an input of rank 2")
    return node.graph.cast(node.graph.apply("equal", _diagonals(node), node.attribute("k", 0)), dtype)


@operator("Trilu")
def triangle(node: Node) -> Value:
    graph = node.graph
    offset = graph.reshape(_scalar(node, 1), []) if node.has(1) else 0
    kept = graph.apply("greater_equal" if node.attribute("upper", 1) else "less_equal", _diagonals(node), offset)
    return graph.apply("where", kept, node.value(0), 0)


def _diagonals(node: Node) -> Value:
    """Column minus row, over the last two axes."""
    graph, (rows, columns) = node.graph, node.shape(0)[-2:]
    return graph.apply("subtract", count_up(graph, columns), graph.reshape(count_up(graph, rows), [rows, 1]))


@operator("OneHot")
def one_hot(node: Node) -> Value:
    graph, shape = node.graph, node.shape(0)
    axis = from_front(node.attribute("axis", -1), len(shape) + 1)
    (depth,) = graph.sizes(graph.cast(_scalar(node, 1), "int64"))
    graph.facts.require(depth >= 1, "a positive depth")
    shape.insert(axis, *graph.settle([depth]))

    def element(index: list[tirx.Expr], indices: te.Tensor, values: te.Tensor, depth: tirx.Expr) -> tirx.Expr:
        hot = indices(*index[:axis], *index[axis + 1 :])
        return tirx.Select(equal(choose(hot < 0, hot + depth, hot), index[axis]), values[1], values[0])

    indices, values = graph.tensor(graph.cast(node.value(0), "int64")), graph.expect(node.value(2), [2], "values")
    return graph.generate("one_hot", shape, element, indices, values, expression(shape[axis]))
