"""Conversions to and from quantised types, and the operators that a quantised value passes through unchanged."""

from dataclasses import replace

import numpy as np

from sparsec.frontend.onnx.node import Node, from_front
from sparsec.frontend.onnx.quantised.constants import QuantisedConstant
from sparsec.frontend.onnx.quantised.conversion import dequantise, given, quantise
from sparsec.frontend.onnx.quantised.tensors import Levels, Rounded, quantised_dynamically
from sparsec.frontend.onnx.registry import MICROSOFT, operator
from sparsec.frontend.onnx.values import HALVES, Value, dtype_named, is_constant
from sparsec.ops.quantised import FakeQuantise, Quantisation


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(node: Node) -> Value:
    dtype = node.dtype(2) if node.has(2) else dtype_named(node.attribute("output_dtype", 0) or 2)
    return quantise(node, node.value(0), dtype, *given(node, 1, 2), **_granularity(node))


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(node: Node) -> Value:
    return dequantise(node, node.inputs[0], *given(node, 1, 2), **_granularity(node))


def _granularity(node: Node) -> dict[str, int]:
    return {"axis": node.attribute("axis", 1), "block": node.attribute("block_size", 0)}


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: Node) -> Value:
    return quantised_dynamically(node.value(0))


@operator("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "MaxPool", "Slice", first=True)
def keep_grid(node: Node) -> Value:
    """These only move or pick values, so they can do it to the fp32 ones."""
    levels = node.inputs[0] if node.has(0) else None
    if not isinstance(levels, Levels) or not isinstance(levels.grid, Quantisation) or node.wants(1):
        return NotImplemented
    moved = node.scope.convert(replace(node, inputs=[levels.real, *node.inputs[1:]]))[0]
    return replace(levels, real=Rounded(moved, FakeQuantise(levels.grid, known=True)))


@operator("Transpose", first=True)
def transpose_weight(node: Node) -> Value:
    if not isinstance(weight := given(node, 0)[0], QuantisedConstant):
        return NotImplemented
    axes = list(range(weight.stored.ndim))
    order = node.attribute("perm", axes[::-1])
    return weight.transposed(order) if axes and sorted(order) == axes else NotImplemented


@operator("Cast", first=True)
def cast_weight(node: Node) -> Value:
    weight = given(node, 0)[0]
    if isinstance(weight, QuantisedConstant) and dtype_named(node.attribute("to")) in ("float32", *HALVES):
        return weight
    return NotImplemented


@operator("Gather", first=True)
def gather_rows(node: Node) -> Value:
    """An embedding table stays narrow: only the rows that are read are widened."""
    table = given(node, 0)[0]
    if not isinstance(table, QuantisedConstant) or is_constant(node.value(1)):
        return NotImplemented
    return gathered(node, table, node.attribute("axis", 0))


def gathered(node: Node, table: QuantisedConstant, axis: int) -> Value:
    """The entries that the node's second input names."""
    graph, indices, axis = node.graph, node.value(1), from_front(axis, table.stored.ndim)
    added = len(graph.shape(indices)) - 1

    def taken(parameter: np.ndarray) -> Value:
        if table.axis == axis:
            parameter = table.spread(parameter)
        if parameter.shape[axis] == 1:
            rows = parameter.reshape(*parameter.shape[:axis], *[1] * (added + 1), *parameter.shape[axis + 1 :])
        else:
            rows = node.convert("Gather", parameter, indices, axis=axis)
        if table.axis == axis or table.block == 1 or parameter.shape[table.axis] == 1:
            return rows
        blocks = np.arange(table.stored.shape[table.axis]) // table.block
        return node.convert("Gather", rows, blocks, axis=table.axis + added * (table.axis > axis))

    stored = graph.cast(node.convert("Gather", table.stored, indices, axis=axis), "float32")
    return graph.apply("multiply", graph.apply("subtract", stored, taken(table.zero)), taken(table.scale))
