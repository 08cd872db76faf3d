"""Activations. Those that are missing here come from their ONNX function bodies."""

from functools import reduce

import numpy as np
from tvm import relax, tirx

from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import product
from sparsec.frontend.onnx.values import Value


@operator("Relu")
def relu(node: Node) -> Value:
    return node.graph.apply("nn.relu", node.value(0))


@operator("Gelu")
def gelu(node: Node) -> Value:
    exact = node.choice("approximate", ("none", "tanh")) == "none"
    return node.graph.apply("nn.gelu" if exact else "nn.gelu_tanh", node.value(0))


@operator("Swish")
def swish(node: Node) -> Value:
    return node.graph.apply("nn.silu", node.value(0)) if node.attribute("alpha", 1.0) == 1 else NotImplemented


@operator("LeakyRelu")
def leaky_relu(node: Node) -> Value:
    return node.graph.emit(relax.op.nn.leakyrelu(node.tensor(0), node.attribute("alpha", 0.01)))


@operator("PRelu")
def parametric_relu(node: Node) -> Value:
    graph, (x, slope) = node.graph, node.values()
    return graph.apply("where", graph.apply("less", x, 0), graph.apply("multiply", x, slope), x)


@operator("HardSigmoid")
def hard_sigmoid(node: Node) -> Value:
    return _ramp(node, node.attribute("alpha", 0.2), node.attribute("beta", 0.5))


@operator("HardSwish")
def hard_swish(node: Node) -> Value:
    return node.graph.apply("multiply", node.value(0), _ramp(node, 1 / 6, 0.5))


def _ramp(node: Node, slope: float, offset: float) -> Value:
    graph = node.graph
    return graph.emit(
        relax.op.clip(graph.apply("add", graph.apply("multiply", node.tensor(0), slope), offset), 0.0, 1.0)
    )


@operator("Softplus")
def softplus(node: Node) -> Value:
    """max(x, 0) + log(1 + exp(-|x|)) cannot overflow."""
    graph, x = node.graph, node.value(0)
    small = graph.apply("exp", graph.apply("negative", graph.apply("abs", x)))
    logarithm = graph.map("log1p", _small_log1p, small) if node.dtype(0) == "float32" else node.convert("Log1p", small)
    return graph.apply("add", graph.apply("nn.relu", x), logarithm)


def _small_log1p(x: tirx.Expr) -> tirx.Expr:
    """2 atanh(x / (2 + x)), as a series that vectorises. From 0 to 1 it is exact in fp32."""
    ratio = x / (x + 2.0)
    return ratio * reduce(lambda total, odd: total * (ratio * ratio) + 2 / odd, range(11, 0, -2), 2 / 13)


@operator("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: Node) -> Value:
    """Before opset 13 these act on all the axes from the given one."""
    graph, shape = node.graph, node.shape(0)
    axis = node.axis(-1 if node.opset >= 13 else 1)
    x = graph.tensor(
        node.value(0) if node.opset >= 13 else graph.reshape(node.value(0), [*shape[:axis], product(shape[axis:])])
    )
    if node.type == "Hardmax":
        sizes = graph.shape(x)
        positions = node.convert(
            "Range", np.array(0), node.convert("Gather", node.convert("Shape", x), np.array(axis)), np.array(1)
        )
        positions = graph.reshape(positions, [sizes[axis]] + [1] * (len(sizes) - axis - 1))
        result = graph.cast(graph.apply("equal", node.convert("ArgMax", x, axis=axis), positions), node.dtype(0))
    else:
        result = graph.emit((relax.op.nn.softmax if node.type == "Softmax" else relax.op.nn.log_softmax)(x, axis))
    return graph.reshape(result, shape)
