"""QuantizeLinear and DequantizeLinear as functions, since every quantised operator is built from them."""

import numpy as np

from sparsec.errors import ModelError, UnsupportedError
from sparsec.frontend.onnx.node import Node, from_front
from sparsec.frontend.onnx.quantised.constants import QuantisedConstant
from sparsec.frontend.onnx.quantised.tensors import Levels, Rounded, grid_of, single, to_levels
from sparsec.frontend.onnx.sizes import product, spell_shape
from sparsec.frontend.onnx.values import DTYPES, Value, dense, dtype_of, is_constant
from sparsec.ir import Size
from sparsec.ops.quantised import FakeQuantise


def given(node: Node, *indices: int) -> list[Value]:
    """Inputs as they were produced, with None for those left out."""
    return [node.inputs[index] if node.has(index) else None for index in indices]


def quantise(
    node: Node, value: Value, dtype: str, scale: Value, zero: Value, *, axis: int = 1, block: int = 0
) -> Value:
    graph = node.graph
    value = graph.cast(value, "float32")
    if "int" not in dtype or not (dtype in DTYPES or is_constant(value)):
        raise UnsupportedError(
            f"quantises to {dtype}, a scheme that sparsec does not support. Quantise to 8-bit or 16-bit integers"
        )
    if not is_constant(value) and (grid := grid_of(scale, zero, dtype)):
        return Levels(Rounded(value, FakeQuantise(grid)), dtype, grid)
    scale, zero = (_spread(node, part, graph.shape(value), axis, block) for part in _parameters(node, scale, zero))
    return graph.cast(to_levels(graph, value, scale, zero, dtype), dtype)


def dequantise(node: Node, value: Value, scale: Value, zero: Value, *, axis: int = 1, block: int = 0) -> Value:
    graph = node.graph
    if isinstance(value, Levels) and value.has_zero(zero) and single(value.factor_of(scale)) == 1:
        return value.real
    value, (steps, middle) = graph.resolve(value), _parameters(node, scale, zero)
    shape, dtype = graph.shape(value), dtype_of(value)
    if all(map(is_constant, (value, steps, middle))) and "int" in dtype:
        stored = dense(value) if dtype in DTYPES else dense(value).astype(np.int8)
        middle, steps = (dense(_aligned(node, part, shape, axis, block)) for part in (middle, steps))
        if block:
            return QuantisedConstant(stored, middle, steps, from_front(axis, len(shape)), block)
        return QuantisedConstant(stored, middle, steps)
    steps, middle = (_spread(node, part, shape, axis, block) for part in (steps, middle))
    real = graph.apply("multiply", graph.apply("subtract", graph.cast(value, "float32"), middle), steps)
    grid = grid_of(scale, zero, dtype)
    return Rounded(real, FakeQuantise(grid, known=True)) if grid else real


def _parameters(node: Node, scale: Value, zero: Value) -> tuple[Value, Value]:
    if scale is None:
        raise ModelError("lacks a scale")
    return node.graph.cast(scale, "float32"), node.graph.cast(np.zeros(()) if zero is None else zero, "float32")


def _aligned(node: Node, parameter: Value, shape: list[Size], axis: int, block: int) -> Value:
    """A scale or a zero-point, with the rank of the tensor that it belongs to."""
    graph, own, rank = node.graph, node.graph.shape(parameter), len(shape)
    if isinstance(count := product(own), int) and count == 1:
        return graph.reshape(parameter, [1] * rank)
    axis = from_front(axis, rank)
    need = f"a scale and a zero-point that suit its tensor of {spell_shape(shape)}, but is given {spell_shape(own)}"
    if block:
        wanted = [*shape[:axis], (shape[axis] + block - 1) // block, *shape[axis + 1 :]]
    elif len(own) == 1:
        wanted, own = ([size if at == axis else 1 for at in range(rank)] for size in (shape[axis], own[0]))
    else:  # a batch of matrices, with a value for each of their rows or columns
        wanted = own = [1] * (rank - len(own)) + own
    graph.facts.require(block >= 0 and len(own) == rank, need)
    return graph.reshape(parameter, [graph.facts.unify(*pair, need) for pair in zip(own, wanted, strict=True)])


def _spread(node: Node, parameter: Value, shape: list[Size], axis: int, block: int) -> Value:
    """So that it broadcasts against the tensor."""
    parameter = _aligned(node, parameter, shape, axis, block)
    if block < 2 or (isinstance(blocks := node.graph.shape(parameter)[axis], int) and blocks == 1):
        return parameter
    if not isinstance(length := shape[axis], int):
        raise UnsupportedError("quantises in blocks along a dynamic dimension. Fix it with input_shapes")
    return node.convert("Gather", parameter, np.arange(length) // block, axis=axis)
