"""What the graph does with each input, which says what sizes and values the input may have."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import onnx

from sparsec.frontend.onnx.reading.order import all_nodes
from sparsec.frontend.onnx.source import Port, Source

_SAME_SHAPE = {"Identity", "Cast", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Dropout"}
_SAME_VALUES = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice"}
_SAME_VALUES |= {"Concat", "Split", "Tile", "Gather", "Pad"}
_SAME_AXES = _SAME_SHAPE | {"Add", "Sub", "Mul", "Div", "Relu", "Pad", "BatchNormalization"}
# Where each kind of layer has its weight.
_CONVOLUTIONS = {"Conv": 1, "FusedConv": 1, "ConvInteger": 1, "QLinearConv": 3}
_PRODUCTS = {"MatMul": 1, "MatMulInteger": 1, "Gemm": 1, "FusedGemm": 1, "QLinearMatMul": 3}
# For an operator's input that holds indices, the input that holds the table.
_TABLES = {
    ("Gather", 1): 0,
    ("GatherElements", 1): 0,
    ("GatherBlockQuantized", 1): 0,
    ("EmbedLayerNormalization", 0): 2,
    ("EmbedLayerNormalization", 1): 4,
    ("EmbedLayerNormalization", 8): 3,
    ("RotaryEmbedding", 1): 2,
    ("RotaryEmbedding", 3): 1,
}


class Uses:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.nodes = list(all_nodes(source.nodes))
        self.operators = {node.op_type for node in self.nodes}
        self._shapes = {name: value.shape for name, value in source.constants.items()}
        self._readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        for node in self.nodes:
            for slot, name in enumerate(node.input):
                self._readers[name].append((node, slot))
            if node.op_type in _SAME_SHAPE and node.input and node.input[0] in self._shapes:
                self._shapes[node.output[0]] = self._shapes[node.input[0]]

    def table_rows(self, name: str) -> int | None:
        """The length of the shortest constant table that the input's values index."""
        lengths = []
        for node, slot in self._reach(name, _SAME_VALUES):
            if (table := _TABLES.get((node.op_type, slot))) is not None and (shape := self._shape(node, table)):
                lengths.append(shape[_integer(node, "axis") % len(shape)])
        return min(lengths, default=None)

    def is_index(self, name: str) -> bool:
        return any((node.op_type, slot) in _TABLES for node, slot in self._reach(name, _SAME_VALUES))

    def is_lengths(self, name: str) -> bool:
        """Whether it gives the length of each sequence to a recurrent or attention operator."""
        slots = {("LSTM", 4), ("GRU", 4), ("RNN", 4), ("ReverseSequence", 1), ("Attention", 3)}
        return any((node.op_type, slot) in slots for node, slot in self._reach(name, _SAME_SHAPE))

    def compared_with(self, name: str) -> list[int]:
        """The constant whole numbers that the input is tested for, such as a sampling rate."""
        others = (node.input[1 - slot] for node, slot in self._reach(name, _SAME_VALUES) if node.op_type == "Equal")
        constants = (self.source.constants.get(other) for other in others)
        return [int(x.item()) for x in constants if isinstance(x, np.ndarray) and x.size == 1 and x.dtype.kind in "iu"]

    def forced_sizes(self, port: Port) -> dict[int, int]:
        """Axes that the file may call dynamic, but whose size the first layer's weight fixes."""
        forced = {}
        for node, axes in self._first_layers(port):
            weight = self._shape(node, (_CONVOLUTIONS | _PRODUCTS)[node.op_type])
            if node.op_type in _CONVOLUTIONS and len(weight) == len(axes) > 2:
                forced[axes[1]] = weight[1] * _integer(node, "group", 1)
            elif node.op_type in _PRODUCTS and len(weight) == 2 and axes:
                forced[axes[0 if _integer(node, "transA") else -1]] = weight[1 if _integer(node, "transB") else 0]
        for node, slot in self._readers[port.name]:
            if node.op_type == "GroupQueryAttention" and slot in (3, 4) and (size := self._head_size(node)):
                forced[3] = size
        return forced

    def _head_size(self, attention: onnx.NodeProto) -> int | None:
        """From the width of the layer that gives its queries, with its keys and values if they are packed."""
        heads = _integer(attention, "num_heads") + 2 * _integer(attention, "kv_num_heads") * (not attention.input[1])
        producers = {output: node for node in self.nodes for output in node.output}
        node = producers.get(attention.input[0])
        while node and node.op_type not in (*_PRODUCTS, "MatMulNBits"):
            node = next((producers[name] for name in node.input if name in producers), None)
        if not node or not heads:
            return None
        width = [_integer(node, "N")] if node.op_type == "MatMulNBits" else self._shape(node, _PRODUCTS[node.op_type])
        return width[-1] // heads if width else None

    def image_axes(self, port: Port) -> set[int]:
        return {axis for node, axes in self._first_layers(port) if node.op_type in _CONVOLUTIONS for axis in axes[2:]}

    @property
    def cast_types(self) -> set[str]:
        """Such as "float16"."""
        names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
        return {names.get(_integer(node, "to"), "") for node in self.nodes if node.op_type == "Cast"}

    @cached_property
    def positional_sizes(self) -> list[int]:
        """Image or audio sizes at which the first convolutions give as many positions as an added table has rows.

        Vision and speech transformers accept that size alone, though their exports call it dynamic.
        """
        stride, window = 1, 1
        for node in self.nodes:
            if node.op_type in _CONVOLUTIONS:
                strides = [step for entry in node.attribute if entry.name == "strides" for step in entry.ints]
                stride *= strides[0] if strides else 1
                window = len(self._shape(node, _CONVOLUTIONS[node.op_type])) - 2
            elif node.op_type == "Add":
                for shape in (self._shape(node, 0), self._shape(node, 1)):
                    if len(shape) > 1 and shape[-2] > 1:
                        rows = shape[-2]
                        return [rows * stride] if window == 1 else [math.isqrt(rows) * stride]
        return []

    def _shape(self, node: onnx.NodeProto, slot: int) -> tuple[int, ...]:
        """Empty unless that input is a constant."""
        return self._shapes.get(node.input[slot], ()) if slot < len(node.input) else ()

    def _reach(self, name: str, through: set[str]) -> Iterator[tuple[onnx.NodeProto, int]]:
        pending, seen = [name], {name}
        while pending:
            for node, slot in self._readers[pending.pop()]:
                yield node, slot
                if node.op_type in through and (slot == 0 or node.op_type == "Concat"):
                    pending += set(node.output) - seen
                    seen.update(node.output)

    def _first_layers(self, port: Port) -> Iterator[tuple[onnx.NodeProto, tuple[int, ...]]]:
        """Each with the input's axes in the order in which the layer sees them."""
        pending, seen = [(port.name, tuple(range(len(port.shape or ()))))], set()
        while pending:
            name, axes = pending.pop()
            for node, slot in self._readers[name]:
                if slot != 0 or not node.output or node.output[0] in seen:
                    continue
                seen.add(node.output[0])
                if node.op_type in _CONVOLUTIONS or node.op_type in _PRODUCTS:
                    yield node, axes
                elif node.op_type in _SAME_AXES:
                    pending.append((node.output[0], axes))
                elif node.op_type == "Transpose":
                    order = list(node.attribute[0].ints) if node.attribute else list(range(len(axes)))[::-1]
                    if sorted(order) == list(range(len(axes))):
                        pending.append((node.output[0], tuple(axes[axis] for axis in order)))


def _integer(node: onnx.NodeProto, name: str, default: int = 0) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)
