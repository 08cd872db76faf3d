"""Normalisations."""

from collections.abc import Sequence

import numpy as np
from tvm import relax

from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import product, same, spell
from sparsec.frontend.onnx.values import Value, dtype_of, symbolic
from sparsec.ir import Size


@operator("LayerNormalization")
def layer_normalization(node: Node) -> Value:
    graph, axis, epsilon = node.graph, node.axis(-1), node.attribute("epsilon", 1e-5)
    result = layer_norm(graph, node.value(0), node.value(1), node.optional(2), axis, epsilon)
    if not (node.wants(1) or node.wants(2)):
        return result
    mean, variance = _moments(graph, node.tensor(0), range(axis, node.rank(0)))
    inverse = graph.apply("divide", 1, graph.apply("sqrt", graph.apply("add", variance, epsilon)))
    return result, graph.cast(mean, "float32"), graph.cast(inverse, "float32")


def layer_norm(graph: Graph, value: Value, scale: Value, shift: Value | None, axis: int, epsilon: float) -> Value:
    """Over all the axes from the given one, which is counted from the front."""
    axes = list(range(axis, len(graph.shape(value))))
    shift = np.zeros((), dtype_of(value)) if shift is None else shift
    factors = _per_feature(graph, value, axis, [scale, shift])
    if factors is None:
        return _affine(graph, _standardise(graph, graph.tensor(value), axes, epsilon), scale, shift)
    return graph.emit(relax.op.nn.layer_norm(*factors, axes, epsilon))


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(node: Node) -> Value:
    return rms_norm(node.graph, node.value(0), node.value(1), node.axis(-1), node.attribute("epsilon", 1e-5))


def rms_norm(graph: Graph, value: Value, scale: Value, axis: int, epsilon: float) -> Value:
    """Over all the axes from the given one, which is counted from the front."""
    axes = list(range(axis, len(graph.shape(value))))
    if factors := _per_feature(graph, value, axis, [scale]):
        return graph.emit(relax.op.nn.rms_norm(*factors, axes, epsilon))
    square = graph.emit(relax.op.mean(graph.tensor(graph.apply("multiply", value, value)), axes, True))
    normal = graph.apply("divide", value, graph.apply("sqrt", graph.apply("add", square, epsilon)))
    return graph.apply("multiply", graph.cast(normal, dtype_of(scale)), scale)


def _per_feature(graph: Graph, value: Value, axis: int, factors: Sequence[Value]) -> list[relax.Expr] | None:
    """The arguments of Relax's norms, unless a factor varies along the other axes."""
    rank = len(graph.shape(value))
    shape = graph.common_shape([value, *factors])
    if len(shape) > rank or any(dtype_of(factor) != "float32" for factor in (value, *factors)):
        return None
    arguments = [graph.tensor(graph.broadcast_to(value, shape))]
    for factor in factors:
        own = graph.shape(factor)
        outer = max(len(own) - (rank - axis), 0)
        if not same(product(own[:outer]), 1):
            return None
        arguments.append(graph.tensor(graph.broadcast_to(graph.reshape(factor, own[outer:]), shape[axis:])))
    return arguments


@operator("BatchNormalization")
def batch_normalization(node: Node) -> Value:
    graph, shape, epsilon = node.graph, node.shape(0), node.attribute("epsilon", 1e-5)
    if not node.attribute("spatial", 1):
        scale, shift, mean, variance = node.values()[1:]
        return _affine(graph, _centre(graph, node.value(0), mean, variance, epsilon), scale, shift)
    channels = shape[1] if len(shape) > 1 else 1
    scale, shift, mean, variance = (_per_channel(node, index, channels) for index in range(1, 5))
    value = graph.tensor(graph.reshape(node.value(0), [shape[0], channels, *shape[2:]]))
    running = []
    if node.attribute("training_mode", 0):
        momentum = node.attribute("momentum", 0.9)
        moments = [graph.reshape(m, [channels]) for m in _moments(graph, value, [0, *range(2, len(shape))])]
        for old, new in zip((mean, variance), moments, strict=True):
            running.append(_affine(graph, old, momentum, graph.apply("multiply", new, 1 - momentum)))
        mean, variance = moments
    factors = map(graph.tensor, (scale, shift, mean, variance))
    results = graph.emit(relax.op.nn.batch_norm(value, *factors, 1, epsilon, training=False))
    return graph.reshape(graph.emit(relax.TupleGetItem(results, 0)), shape), *running


@operator("InstanceNormalization", "GroupNormalization")
def group_normalization(node: Node) -> Value:
    graph, shape = node.graph, node.shape(0)
    batch, channels, *image = shape
    groups, members = channels, 1
    if node.type == "GroupNormalization":
        groups = node.attribute("num_groups")
        graph.facts.unify(channels % groups, 0, f"channels that divide into {groups} groups")
        members = channels // groups
    grouped = graph.tensor(graph.reshape(node.value(0), [batch, groups, members * product(image)]))
    epsilon = node.attribute("epsilon", 1e-5)
    if node.type == "InstanceNormalization" and {node.dtype(index) for index in range(3)} == {"float32"}:
        scale, shift = (graph.conform(graph.tensor(_per_channel(node, index, groups)), [groups]) for index in (1, 2))
        return graph.reshape(graph.emit(relax.op.nn.instance_norm(grouped, scale, shift, 1, [2], epsilon)), shape)
    normal = _standardise(graph, grouped, [2], epsilon)
    if node.type == "GroupNormalization" and node.opset < 21 and same(product(node.shape(1)), groups):
        scale, shift = (graph.reshape(_per_channel(node, index, groups), [groups, 1]) for index in (1, 2))
        return graph.reshape(_affine(graph, normal, scale, shift), shape)
    column = [channels] + [1] * len(image)
    scale, shift = (graph.reshape(_per_channel(node, index, channels), column) for index in (1, 2))
    return _affine(graph, graph.reshape(normal, shape), scale, shift)


@operator("LpNormalization")
def lp_normalization(node: Node) -> Value:
    graph, order = node.graph, node.attribute("p", 2)
    graph.facts.require(order in (1, 2), "p to be 1 or 2")
    norm = node.convert(f"ReduceL{order}", node.value(0), symbolic([node.axis(-1)]))
    return graph.apply("where", graph.apply("equal", norm, 0), 0, graph.apply("divide", node.value(0), norm))


@operator("LRN")
def local_response_normalization(node: Node) -> Value:
    graph, value, shape, size = node.graph, node.value(0), node.shape(0), node.attribute("size")
    squares = graph.reshape(graph.apply("multiply", value, value), [shape[0], 1, shape[1], product(shape[2:])])
    pads = [(size - 1) // 2, 0, size // 2, 0]
    mean = node.convert("AveragePool", squares, kernel_shape=[size, 1], pads=pads, count_include_pad=1)
    base = _affine(graph, graph.reshape(mean, shape), node.attribute("alpha", 1e-4), node.attribute("bias", 1.0))
    return graph.apply("divide", value, graph.apply("power", base, node.attribute("beta", 0.75)))


def _per_channel(node: Node, index: int, channels: Size) -> Value:
    graph, count = node.graph, product(node.shape(index))
    need = f"{spell(channels)} entries in {node.proto.input[index]!r}, but is given {spell(count)}"
    return graph.cast(graph.reshape(node.value(index), [graph.facts.unify(count, channels, need)]), node.dtype(0))


def _moments(graph: Graph, tensor: relax.Expr, axes: Sequence[int]) -> tuple[relax.Expr, relax.Expr]:
    mean = graph.emit(relax.op.mean(tensor, list(axes), True))
    centred = graph.apply("subtract", tensor, mean)
    return mean, graph.emit(relax.op.mean(graph.apply("multiply", centred, centred), list(axes), True))


def _standardise(graph: Graph, tensor: relax.Expr, axes: Sequence[int], epsilon: float) -> Value:
    unread = graph.emit(relax.op.ones([tensor.ty.shape.values[axis] for axis in axes], dtype_of(tensor)))
    return graph.emit(relax.op.nn.layer_norm(tensor, unread, unread, list(axes), epsilon, center=False, scale=False))


def _centre(graph: Graph, value: Value, mean: Value, variance: Value, epsilon: float) -> Value:
    spread = graph.apply("sqrt", graph.apply("add", variance, epsilon))
    return graph.apply("divide", graph.apply("subtract", value, mean), spread)


def _affine(graph: Graph, value: Value, scale: Value, shift: Value) -> Value:
    return graph.apply("add", graph.apply("multiply", value, scale), shift)
