"""The operators that onnxruntime's optimisers write, taken apart again so that sparsec's own fusion sees the parts."""

from collections.abc import Sequence

import numpy as np

from sparsec.errors import UnsupportedError
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.operators.convolution import conv
from sparsec.frontend.onnx.operators.creation import count_up
from sparsec.frontend.onnx.operators.normalisation import layer_norm, rms_norm
from sparsec.frontend.onnx.operators.products import gemm, multiply, swap_last
from sparsec.frontend.onnx.operators.slicing import pieces
from sparsec.frontend.onnx.registry import MICROSOFT, operator
from sparsec.frontend.onnx.values import Value

_PLAIN_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish")
_ACTIVATIONS_WITH_FACTORS = {
    "LeakyRelu": ("alpha",),
    "Elu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


@operator("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def gelu(node: Node) -> Value:
    return node.graph.apply("nn.gelu_tanh" if node.type == "FastGelu" else "nn.gelu", node.plus(node.value(0), 1))


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(node: Node) -> Value:
    return node.convert("Swish", node.value(0), alpha=node.attribute("alpha", 1.702))


@operator("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(node: Node) -> Value:
    graph, half = node.graph, node.shape(0)[-1] // 2
    value, gate = pieces(graph, node.plus(node.value(0), 1), node.rank(0) - 1, [half, half])
    return graph.apply("multiply", value, graph.apply("nn.gelu", gate))


@operator("BiasAdd", domain=MICROSOFT)
def bias_add(node: Node) -> Value:
    return node.plus(node.plus(node.value(0), 1), 2)


@operator("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(node: Node) -> Value:
    graph, operands = node.graph, []
    for index, side in enumerate("AB"):
        value, rank = node.value(index), node.rank(index)
        if node.attribute(f"transBatch{side}", 0):
            value = graph.transpose(value, [*range(1, rank - 1), 0, rank - 1])
        operands.append(swap_last(graph, value) if node.attribute(f"trans{side}", 0) else value)
    return multiply(node, operands[0], operands[1], node.attribute("alpha", 1.0))


@operator("GemmFastGelu", domain=MICROSOFT)
def gemm_fast_gelu(node: Node) -> Value:
    return node.graph.apply("nn.gelu_tanh", node.plus(multiply(node, node.value(0), node.value(1)), 2))


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(node: Node) -> Value:
    factors = [node.attribute(f"activation_{name}", None) for name in ("alpha", "beta", "gamma")]
    return _activated(node, gemm(node), [factor for factor in factors if factor is not None])


@operator("FusedConv", domain=MICROSOFT)
def fused_conv(node: Node) -> Value:
    return _activated(node, node.plus(conv(node), 3), node.attribute("activation_params", []))


def _activated(node: Node, value: Value, factors: Sequence[float]) -> Value:
    name = node.attribute("activation", "")
    if name in ("", "Identity"):
        return value
    if name == "Clip":
        return node.convert(name, value, *(np.array(limit, np.float32) for limit in factors))
    if name not in (*_PLAIN_ACTIVATIONS, *_ACTIVATIONS_WITH_FACTORS):
        raise UnsupportedError(f"has the activation {name!r}, which sparsec does not know")
    return node.convert(name, value, **dict(zip(_ACTIVATIONS_WITH_FACTORS.get(name, ()), factors, strict=False)))


@operator("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(node: Node) -> Value:
    graph, axis, epsilon = node.graph, node.rank(0) - 1, node.attribute("epsilon", 1e-12)
    if node.wants(1) or node.wants(2):
        raise UnsupportedError("asks for the statistics that only training needs")
    simplified = "Simplified" in node.type
    total = node.plus(node.plus(node.value(0), 3 if simplified else 4), 1)
    if simplified:
        return rms_norm(graph, total, node.value(2), axis, epsilon), None, None, total
    return layer_norm(graph, total, node.value(2), node.optional(3), axis, epsilon), None, None, total


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(node: Node) -> Value:
    graph, (batch, tokens) = node.graph, node.shape(0)
    total = node.convert("Gather", node.value(2), node.value(0))
    positions = node.value(8) if node.has(8) else count_up(graph, tokens)
    total = graph.apply("add", total, node.convert("Gather", node.value(3), positions))
    if node.has(1):
        total = graph.apply("add", total, node.convert("Gather", node.value(4), node.value(1)))
    if node.has(7):
        present = graph.cast(graph.apply("equal", node.value(7), 1), "int32")
        lengths = node.convert("ReduceSum", present, np.array([1]), keepdims=0)
    else:
        lengths = graph.broadcast_to(np.zeros((), np.int32), [batch])
    return layer_norm(graph, total, node.value(5), node.value(6), 2, node.attribute("epsilon", 1e-12)), lengths, total


@operator("Range", "Trilu", "GatherND", domain=MICROSOFT)
def now_standard(node: Node) -> Value:
    """These lived in onnxruntime's domain before ONNX adopted them."""
    inputs = node.values() if node.type == "GatherND" else [node.value(0), node.optional(1), node.optional(2)]
    if node.type == "Range" and not node.has(2):
        inputs[2] = np.ones((), node.dtype(0))
    attributes = {attribute.name: node.attribute(attribute.name) for attribute in node.proto.attribute}
    return node.convert(node.type, *inputs, **attributes)
