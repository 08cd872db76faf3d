"""Gathering and scattering. The indices stay as the file has them: the kernels wrap and check them."""

import math

import numpy as np
from tvm import relax

from sparsec.errors import ModelError
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import spell_shape
from sparsec.frontend.onnx.values import (
    LARGEST_FOLDED,
    Symbolic,
    Value,
    dense,
    is_constant,
    is_float,
    is_sparse,
    symbolic,
)
from sparsec.frontend.onnx.weights import is_weight, stored
from sparsec.ir import Size

_REDUCTIONS = ("none", "add", "mul", "max", "min")


@operator("Gather")
def gather(node: Node) -> Value:
    graph, axis, (data, indices) = node.graph, node.axis(0), node.values()
    shape = node.shape(0)
    _check_indices(node, indices, shape[axis])
    if is_constant(indices) and isinstance(data, Symbolic):
        taken = np.take(data.sizes, dense(indices).reshape(-1), axis)
        return symbolic(taken.flat, [*shape[:axis], *indices.shape, *shape[axis + 1 :]], data.dtype)
    if is_constant(indices) and is_constant(data):
        if is_sparse(data) and (data.ndim, indices.ndim) == (2, 1):
            return (data.tocsr()[indices] if axis == 0 else data.tocsc()[:, indices]).tocoo()
        count = math.prod([*shape[:axis], *indices.shape, *shape[axis + 1 :]])
        if count <= max(LARGEST_FOLDED, math.prod(shape)):
            return np.asarray(np.take(dense(data), dense(indices), axis))
    return graph.emit(relax.op.take(_table(node, data) if axis == 0 else node.tensor(0), node.tensor(1), axis))


def _table(node: Node, data: Value) -> relax.Expr:
    """A stack of matrices may hold the weights of experts."""
    is_stack = is_weight(data) and data.ndim == 3 and is_float(data)
    return stored(node, 0, dense(data), operator="MatMul") if is_stack else node.graph.tensor(data)


def _check_indices(node: Node, indices: Value, size: Size) -> None:
    node.graph.facts.require("int" in node.dtype(1), f"integer indices, but is given {node.dtype(1)}")
    if isinstance(indices, np.ndarray) and indices.size and isinstance(size, int):
        for index in (int(indices.min()), int(indices.max())):
            if not -size <= index < size:
                raise ModelError(f"has the index {index}, which is out of range for a size of {size}")


def _check_fit(node: Node, axis: int) -> None:
    data, indices = node.shape(0), node.shape(1)
    need = f"indices that fit its data of {spell_shape(data)}, but is given {spell_shape(indices)}"
    node.graph.facts.require(len(data) == len(indices), need)
    for position, (size, count) in enumerate(zip(data, indices, strict=True)):
        node.graph.facts.require(position == axis or count <= size, need)
    _check_indices(node, node.value(1), data[axis])


@operator("GatherElements")
def gather_elements(node: Node) -> Value:
    axis, (data, indices) = node.axis(0), node.values()
    _check_fit(node, axis)
    if is_constant(data) and is_constant(indices):
        coordinates = list(np.indices(indices.shape, sparse=True))
        coordinates[axis] = dense(indices)
        return dense(data)[tuple(coordinates)]
    return node.graph.emit(relax.op.gather_elements(node.tensor(0), node.tensor(1), axis))


def _coordinates(node: Node, batch: int) -> int:
    count = node.shape(1)[-1]
    if not isinstance(count, int) or not 0 <= count <= node.rank(0) - batch or not 0 <= batch < node.rank(1):
        raise ModelError(f"cannot index data of {spell_shape(node.shape(0))} with {spell_shape(node.shape(1))}")
    return count


@operator("GatherND")
def gather_nd(node: Node) -> Value:
    graph, batch, (data, indices) = node.graph, node.attribute("batch_dims", 0), node.values()
    count = _coordinates(node, batch)
    leading = [graph.facts.unify(*pair) for pair in zip(node.shape(0)[:batch], node.shape(1), strict=False)]
    data, indices = (graph.reshape(value, leading + graph.shape(value)[batch:]) for value in (data, indices))
    if count == 0:
        outer, inner = node.shape(1)[batch:-1], node.shape(0)[batch:]
        return graph.broadcast_to(graph.reshape(data, leading + [1] * len(outer) + inner), leading + outer + inner)
    if is_constant(data) and is_constant(indices) and batch == 0:
        return np.asarray(dense(data)[tuple(np.moveaxis(dense(indices), -1, 0))])
    return graph.emit(relax.op.gather_nd(_table(node, data), graph.tensor(graph.cast(indices, "int64")), batch))


def _reduction(node: Node) -> str:
    return node.choice("reduction", _REDUCTIONS).replace("none", "update")


@operator("ScatterElements", "Scatter")
def scatter_elements(node: Node) -> Value:
    axis = node.axis(0)
    updates = node.graph.expect(node.value(2), node.shape(1), "updates")
    _check_fit(node, axis)
    indices = node.graph.conform(node.tensor(1), node.graph.shape(updates))
    return node.graph.emit(relax.op.scatter_elements(node.tensor(0), indices, updates, axis, _reduction(node)))


@operator("ScatterND")
def scatter_nd(node: Node) -> Value:
    graph, count = node.graph, _coordinates(node, 0)
    updates = graph.expect(node.value(2), node.shape(1)[:-1] + node.shape(0)[count:], "updates")
    data, indices = node.value(0), node.value(1)
    if count == 0:  # every update covers the whole tensor
        data = graph.reshape(data, [1, *node.shape(0)])
        indices = graph.broadcast_to(np.zeros((), np.int64), [*node.shape(1)[:-1], 1])
    result = graph.emit(relax.op.scatter_nd(graph.tensor(data), graph.tensor(indices), updates, _reduction(node)))
    return graph.reshape(result, node.shape(0))
