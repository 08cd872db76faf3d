"""Products with a constant weight become `ops.Linear` and `ops.Convolution`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import relax

from sparsec import ir, ops
from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.sizes import expression, spell
from sparsec.frontend.onnx.values import HALVES, Value, dtype_of, is_constant
from sparsec.frontend.onnx.windows import convolution_window
from sparsec.ir import Size
from sparsec.plan import Origin
from sparsec.sparsity.matrix import Matrix


@dataclass(frozen=True)
class Weight:
    name: str  # of the layer
    shape: tuple[int, ...]  # outputs, inputs, then a convolution's window
    matrix: Matrix
    dtype: str  # as the file stores it


def is_weight(value: Value) -> bool:
    return is_constant(value) and dtype_of(value) == "float32" and 0 not in value.shape


def weight_of(node: Node, index: int, values: Value) -> Weight:
    """`values` is the node's input of this index, arranged as [outputs, inputs, *window]."""
    name = node.proto.name or node.scope.stored_name(node.proto.input[index])
    dtype = str(values.dtype) if str(values.dtype) in HALVES else "float32"
    matrix = _matrix_of(node.graph, values.reshape(values.shape[0], math.prod(values.shape[1:])))
    return Weight(name, tuple(map(int, values.shape)), matrix, dtype)


def linear(node: Node, value: Value, weight: Weight, scale: float = 1.0) -> relax.Expr:
    """`scale * value @ weight.T`."""
    graph = node.graph
    *leading, features = graph.shape(value)
    outputs, inputs = weight.shape
    graph.facts.unify(features, inputs, f"{inputs} input features to match its weight, but is given {spell(features)}")
    matrix = weight.matrix if scale == 1 else weight.matrix.scaled(np.full(outputs, scale))
    layer = ops.Linear(origin=_origin(node, weight), weight=matrix)
    return _call(graph, layer, graph.reshape(value, [*leading, inputs]), [*leading, outputs])


def convolution(node: Node, value: Value, weight: Weight) -> relax.Expr:
    """With the node's attributes, which are those of Conv, and without a bias."""
    graph = node.graph
    window, value = convolution_window(node, value, weight.shape)
    fixed = all(isinstance(pad, int) for pad in window.pads)
    layer = ops.Convolution(
        origin=_origin(node, weight),
        weight=weight.matrix,
        window=window.sizes,
        strides=window.strides,
        dilations=window.dilations,
        groups=node.attribute("group", 1),
        pads=window.pads if fixed else (0,) * len(window.pads),
        same=None if fixed else node.attribute("auto_pad").removeprefix("SAME_").lower(),
    )
    return _call(graph, layer, value, [graph.shape(value)[0], weight.shape[0], *window.output])


def _matrix_of(graph: Graph, values: Value) -> Matrix:
    if not isinstance(values, np.ndarray):
        return Matrix(values)
    key = (values.ctypes.data, values.shape, values.strides, values.dtype)
    if key not in graph.matrices:
        graph.matrices[key] = values, Matrix(values if values.dtype.kind == "f" else values.astype(np.float32))
    return graph.matrices[key][1]


def _origin(node: Node, weight: Weight) -> Origin:
    return Origin(weight.name, node.type, weight.shape, weight.matrix.sparsity, node.position, weight.dtype)


def _call(graph: Graph, layer: ops.Layer, value: Value, shape: Sequence[Size]) -> relax.Expr:
    argument = graph.tensor(value)
    graph.facts.require(dtype_of(argument) == "float32", f"a float input, but is given {dtype_of(argument)}")
    result = relax.TensorType([expression(size) for size in graph.settle(shape)], "float32")
    return graph.emit(ir.call(layer, [argument], result))
