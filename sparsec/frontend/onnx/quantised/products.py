"""Products whose constant operand is quantised keep it as a `QuantisedMatrix`."""

import math
from dataclasses import dataclass, replace

import numpy as np

from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.operators import convolution, products
from sparsec.frontend.onnx.quantised.constants import QuantisedConstant
from sparsec.frontend.onnx.quantised.conversion import dequantise, given
from sparsec.frontend.onnx.quantised.tensors import Levels, Rounded
from sparsec.frontend.onnx.values import Deferred, Value, is_constant
from sparsec.ops.quantised import FakeQuantise, Quantisation

ONE = np.ones((), np.float32)
_EXACT = 2**24  # fp32 holds every whole number up to this


def swapped(graph: Graph, value: Value) -> Value:
    if isinstance(value, QuantisedConstant) and value.stored.ndim == 2:
        return value.transposed([1, 0])
    return products.swap_last(graph, graph.resolve(value))


def multiply(node: Node, left: Value, right: Value, inputs: tuple[int, int], scale: float = 1.0) -> Value:
    """As `operators.products.multiply`, for operands that may be deferred."""
    graph = node.graph
    if _is_matrix(right) and not _is_known(left) and graph.shape(left):
        if (weight := right.transposed([1, 0]).as_weight(node, inputs[1], scale)) is not None:
            return products.weighted(graph, left, products.swap_last(graph, weight), first=False)
    elif _is_matrix(left) and not _is_known(right) and graph.shape(right):
        if (weight := left.as_weight(node, inputs[0], scale)) is not None:
            return products.weighted(graph, right, weight, first=True)
    return products.multiply(node, graph.resolve(left), graph.resolve(right), scale, inputs)


def convolve(node: Node, value: Value, kernel: Value, index: int) -> Value:
    """With the node's attributes and no bias. The kernel derives from the input of this index."""
    graph = node.graph
    if isinstance(kernel, QuantisedConstant) and kernel.stored.ndim > 2:
        if (weight := kernel.as_weight(node, index)) is not None:
            return convolution.convolve(node, graph.resolve(value), weight)
    return convolution.conv(replace(node, inputs=[value, kernel]))


@dataclass(frozen=True, eq=False)
class Sums(Deferred):
    """The result of MatMulInteger or ConvInteger. Most files rescale it at once, and then it is an ordinary layer."""

    node: Node  # its inputs are the two operands, then their zero-points
    bias: np.ndarray | None = None
    dtype: str = "int32"

    def resolve(self, graph: Graph) -> Value:
        left, right = self._operands()
        if isinstance(right, QuantisedConstant) and not _is_known(left):
            sums = self._by_digits(left, right)
        elif self._convolves:
            sums = convolve(self.node, graph.cast(left, "int32"), graph.cast(right, "int32"), 1)
        else:
            sums = products.plain_product(graph, graph.cast(left, "int32"), graph.cast(right, "int32"))
        return graph.cast(sums if self.bias is None else graph.apply("add", sums, self.bias), self.dtype)

    def times(self, scale: Value) -> Value | None:
        """As fp32. None unless the scale is the input's own times a constant for each output."""
        node, graph = self.node, self.node.graph
        left, zero, stored = given(node, 0, 2, 1)
        if not (isinstance(left, Levels) and left.has_zero(zero) and is_constant(stored)):
            return None
        factor, right = left.factor_of(scale), self._weight()
        if factor is None or not isinstance(right, QuantisedConstant) or stored.ndim < 2:
            return None
        rank, axis = (stored.ndim, 0) if self._convolves else (len(graph.shape(left.real)), stored.ndim - 1)
        along = (1,) * (rank - factor.ndim) + factor.shape
        if factor.ndim > rank or factor.size not in (1, stored.shape[axis]):
            return None
        if factor.size != along[1 if self._convolves else -1]:
            return None
        scales = factor.reshape([-1 if at == axis else 1 for at in range(stored.ndim)])
        result = self._product(left.real, replace(right, scale=scales))
        if self.bias is None:
            return result
        return graph.apply("add", result, graph.apply("multiply", self.bias.astype(np.float32), scale))

    @property
    def _convolves(self) -> bool:
        return self.node.type == "ConvInteger"

    def _operands(self) -> tuple[Value, Value]:
        left, zero = given(self.node, 0, 2)
        return dequantise(self.node, self.node.graph.resolve(left), ONE, zero, axis=-2), self._weight()

    def _weight(self) -> Value:
        right, zero = given(self.node, 1, 3)
        return dequantise(self.node, right, ONE, zero, axis=0 if self._convolves else -1)

    def _product(self, left: Value, right: Value) -> Value:
        return convolve(self.node, left, right, 1) if self._convolves else multiply(self.node, left, right, (0, 1))

    def _by_digits(self, left: Value, right: QuantisedConstant) -> Value:
        """Layers give fp32. Where a sum could pass 2**24, the input's digits are multiplied as a batch of their own."""
        node, graph = self.node, self.node.graph
        inner = tuple(range(1, right.stored.ndim)) if self._convolves else max(right.stored.ndim - 2, 0)
        reach = int(np.abs(right.levels().astype(np.int16)).sum(axis=inner, dtype=np.int64).max(initial=1))
        if 255 * reach <= _EXACT:
            return self._whole(self._product(left, right))
        bits = min(max((_EXACT // reach).bit_length() - 1, 1), 4)
        shape, count = graph.shape(left), math.ceil(8 / bits)
        places = (1 << bits * np.arange(count, dtype=np.int32)).reshape(-1, *[1] * len(shape))
        quotients = graph.apply("divide", graph.cast(left, "int32"), places)  # both of these round towards zero
        digits = graph.cast(graph.apply("mod", quotients, 1 << bits), "float32")
        if self._convolves:
            digits = graph.reshape(digits, [count * shape[0], *shape[1:]])
        sums = self._whole(self._product(Rounded(digits, FakeQuantise(Quantisation(1.0, 128), known=True)), right))
        if self._convolves:
            sums = graph.reshape(sums, [count, shape[0], *graph.shape(sums)[1:]])
        weighted = graph.apply("multiply", sums, places.reshape(-1, *[1] * (len(graph.shape(sums)) - 1)))
        return graph.cast(node.convert("ReduceSum", weighted, np.array([0]), keepdims=0), "int32")

    def _whole(self, sums: Value) -> Value:
        return self.node.graph.cast(self.node.convert("Round", sums), "int32")


def _is_matrix(value: Value) -> bool:
    return isinstance(value, QuantisedConstant) and value.stored.ndim == 2


def _is_known(value: Value) -> bool:
    return is_constant(value) or isinstance(value, QuantisedConstant)
