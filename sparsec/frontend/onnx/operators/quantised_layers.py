"""Matrix products and convolutions of quantised values, in each of the forms that files have them."""

from dataclasses import replace

import numpy as np

from sparsec.errors import UnsupportedError
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.operators.convolution import with_bias
from sparsec.frontend.onnx.operators.fused_attention import attend_projected
from sparsec.frontend.onnx.operators.products import scaled
from sparsec.frontend.onnx.quantised.constants import QuantisedConstant
from sparsec.frontend.onnx.quantised.conversion import dequantise, given, quantise
from sparsec.frontend.onnx.quantised.products import Sums, convolve, multiply, swapped
from sparsec.frontend.onnx.quantised.tensors import FittedScale, quantised_dynamically
from sparsec.frontend.onnx.registry import MICROSOFT, operator
from sparsec.frontend.onnx.values import Value, dense, dtype_named, is_constant


@operator("MatMul", "Gemm", "Conv", first=True)
def with_dequantised_weight(node: Node) -> Value:
    left, right = given(node, 0, 1)
    if left is None or right is None or not any(isinstance(value, QuantisedConstant) for value in (left, right)):
        return NotImplemented
    if node.type == "Conv":
        return with_bias(node, convolve(node, left, right, 1))
    result = _general_product(node, left, right, (0, 1))
    if not node.has(2) or not (beta := node.attribute("beta", 1.0)):
        return result
    return node.graph.apply("add", result, scaled(node.graph, node.value(2), beta))


def _general_product(node: Node, left: Value, right: Value, inputs: tuple[int, int]) -> Value:
    """With Gemm's attributes, if the node has them."""
    left = swapped(node.graph, left) if node.attribute("transA", 0) else left
    right = swapped(node.graph, right) if node.attribute("transB", 0) else right
    return multiply(node, left, right, inputs, node.attribute("alpha", 1.0))


@operator("QLinearMatMul")
def qlinear_matmul(node: Node) -> Value:
    left, right = dequantise(node, *given(node, 0, 1, 2), axis=-2), dequantise(node, *given(node, 3, 4, 5), axis=-1)
    return quantise(node, multiply(node, left, right, (0, 3)), node.dtype(7), *given(node, 6, 7), axis=-2)


@operator("QGemm", domain=MICROSOFT)
def qgemm(node: Node) -> Value:
    graph, axis = node.graph, 1 - node.attribute("transB", 0)
    left, right = dequantise(node, *given(node, 0, 1, 2)), dequantise(node, *given(node, 3, 4, 5), axis=axis)
    result = _general_product(node, left, right, (0, 3))
    if node.has(6):
        result = graph.apply("add", result, scaled(graph, _real_bias(node, 6), node.attribute("alpha", 1.0)))
    return quantise(node, result, node.dtype(8), *given(node, 7, 8)) if node.has(7) else result


@operator("QLinearConv")
@operator("QLinearConv", domain=MICROSOFT)
def qlinear_conv(node: Node) -> Value:
    check_channels_first(node)
    image, kernel = dequantise(node, *given(node, 0, 1, 2)), dequantise(node, *given(node, 3, 4, 5), axis=0)
    result = convolve(node, image, kernel, 3)
    if node.has(8):
        result = with_bias(replace(node, inputs=[_real_bias(node, 8)]), result, 0)
    return quantise(node, result, node.dtype(7), *given(node, 6, 7))


def check_channels_first(node: Node) -> None:
    if node.attribute("channels_last", 0):
        raise UnsupportedError(
            "has channels_last=1, which onnxruntime writes when it optimises a file for one machine. "
            "Compile the file as it was before that"
        )


def _real_bias(node: Node, index: int) -> Value:
    """An int32 bias counts in units of the two operands' scales."""
    graph = node.graph
    unit = graph.apply("multiply", node.value(1), node.value(4))
    return graph.apply("multiply", graph.cast(node.value(index), "float32"), unit)


@operator("MatMulInteger", "ConvInteger")
def integer_sums(node: Node) -> Value:
    return Sums(node) if node.has(0) and node.has(1) else node.values()


@operator("Cast", first=True)
def cast_sums(node: Node) -> Value:
    sums = given(node, 0)[0]
    if isinstance(sums, Sums) and dtype_named(node.attribute("to")) == "float32":
        return replace(sums, dtype="float32")
    return NotImplemented


@operator("Add", first=True)
def add_to_sums(node: Node) -> Value:
    for sums, bias in (given(node, 0, 1), given(node, 1, 0)):
        if isinstance(sums, Sums) and sums.bias is None and is_constant(bias) and bias.dtype == sums.dtype == "int32":
            return replace(sums, bias=dense(bias))
    return NotImplemented


@operator("Mul", first=True)
def rescale(node: Node) -> Value:
    for value, other in (given(node, 0, 1), given(node, 1, 0)):
        if isinstance(value, FittedScale) and is_constant(other):
            return _times(node, value, other)
        if isinstance(value, Sums) and value.dtype == "float32" and (result := value.times(other)) is not None:
            return result
    return NotImplemented


def _times(node: Node, scale: Value, other: Value) -> Value:
    if isinstance(scale, FittedScale) and is_constant(other):
        return replace(scale, factor=np.asarray(scale.factor * dense(other)))
    return node.graph.apply("multiply", scale, other)


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(node: Node) -> Value:
    return node.plus(_rescaled_sums(node, *given(node, 0, 2, 4), weight=(1, 3, 5)), 6)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(node: Node) -> Value:
    return node.plus(_rescaled_sums(node, *quantised_dynamically(node.value(0)), weight=(1, 2, 3)), 4)


@operator("QAttention", domain=MICROSOFT)
def quantised_attention(node: Node) -> Value:
    projected = node.plus(_rescaled_sums(node, *given(node, 0, 3, 6), weight=(1, 4, 7)), 2)
    return attend_projected(node, projected, node.optional(5), node.optional(8))


def _rescaled_sums(node: Node, levels: Value, scale: Value, zero: Value, *, weight: tuple[int, int, int]) -> Value:
    """A quantised tensor times the weight whose levels, scale and zero-point are the inputs of these indices."""
    stored, weight_zero = given(node, weight[0], weight[2])
    sums = Sums(replace(node, inputs=[levels, stored, zero, weight_zero]), dtype="float32")
    scale = _times(node, scale, node.value(weight[1]))
    result = sums.times(scale)
    return node.graph.apply("multiply", sums, scale) if result is None else result
