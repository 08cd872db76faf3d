"""onnxruntime's quantised operators that are a plain one between dequantising and quantising."""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from sparsec.frontend.onnx.node import NEWEST_OPSET, Node
from sparsec.frontend.onnx.operators import fused
from sparsec.frontend.onnx.operators.quantised_layers import check_channels_first
from sparsec.frontend.onnx.quantised.conversion import dequantise, given, quantise
from sparsec.frontend.onnx.quantised.tensors import Levels
from sparsec.frontend.onnx.registry import MICROSOFT, operator
from sparsec.frontend.onnx.values import Value

_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean")


@operator(*(f"QLinear{name}" for name in _UNARY), domain=MICROSOFT)
def unary(node: Node) -> Value:
    check_channels_first(node)
    return _wrap(node, [], [0], 3)


@operator("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def binary(node: Node) -> Value:
    return _wrap(node, [], [0, 3], 6)


@operator("QLinearWhere", domain=MICROSOFT)
def where(node: Node) -> Value:
    return _wrap(node, [node.value(0)], [1, 4], 7)


@operator("QLinearConcat", domain=MICROSOFT)
def concat(node: Node) -> Value:
    return _wrap(node, [], range(2, len(node.inputs), 3), 0)


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(node: Node) -> Value:
    tables = [dequantise(node, *given(node, at, at + 6, at + 11)) if node.has(at) else None for at in range(2, 7)]
    return fused.embed_layer_normalization(replace(node, inputs=[*given(node, 0, 1), *tables, *given(node, 7)]))


def _wrap(node: Node, plain: list[Value], operands: Sequence[int], output: int) -> Value:
    """A scale and a zero-point follow each operand. The result's stand at `output`."""
    inputs = [*plain, *(dequantise(node, *given(node, at, at + 1, at + 2)) for at in operands)]
    proto = onnx.helper.make_node(node.type.removeprefix("QLinear"), node.proto.input, node.proto.output)
    proto.attribute.extend(node.proto.attribute)
    result = node.scope.convert(replace(node, proto=proto, opset=node.attribute("opset", NEWEST_OPSET), inputs=inputs))
    first = node.inputs[operands[0]]
    dtype = first.dtype if isinstance(first, Levels) else node.dtype(operands[0])
    return quantise(node, result[0], dtype, *given(node, output, output + 1))
