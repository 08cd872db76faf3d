"""Without VNNI, onnxruntime loses the sums that pass 16 bits in a product of uint8 by int8, but not by uint8.

Its own cure, the option `session.x64quantprecision`, needs the optimisers on, and fails on shared or int8 operands.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from sparsec.verify.editing import graphs_of, replace_nodes

# The places of the input, its zero point, the weight and its zero point. A float input has neither.
SLOTS = {
    "MatMulInteger": (0, 2, 1, 3),
    "MatMulIntegerToFloat": (0, 4, 1, 5),
    "DynamicQuantizeMatMul": (0, 0, 1, 3),
    "QAttention": (0, 6, 1, 7),
    "QGemm": (0, 2, 3, 5),
    "QLinearMatMul": (0, 2, 3, 5),
    "QLinearConv": (0, 2, 3, 5),
}


def make_weights_unsigned(model: onnx.ModelProto) -> None:
    """Add 128 to each such weight and to its zero point, which leaves the meaning as it is."""
    signed = {name for graph in graphs_of(model) for name in _signed_values(graph)}
    names = (f"sparsec.unsigned.{number}" for number in itertools.count())

    def replacement(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        slots, nodes = SLOTS.get(node.op_type, ()), []
        is_signed = [slot < len(node.input) and node.input[slot] in signed for slot in slots]
        if any(is_signed[2:]) and not any(is_signed[:2]):
            node.input.extend([""] * (max(slots) + 1 - len(node.input)))
            for slot in slots[2:]:
                nodes += _shifted(node.input[slot], names)
                node.input[slot] = nodes[-1].output[0]
        return [*nodes, node]

    replace_nodes(model, replacement)


def _signed_values(graph: onnx.GraphProto) -> set[str]:
    signed = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.INT8}
    signed |= {port.name for port in graph.input if port.type.tensor_type.elem_type == TensorProto.INT8}
    for node in graph.node:
        held = node.op_type == "Constant" and any(entry.t.data_type == TensorProto.INT8 for entry in node.attribute)
        if held or (node.op_type in ("Transpose", "Identity", "Reshape") and node.input[0] in signed):
            signed.add(node.output[0])
    return signed


def _shifted(name: str, names: Iterator[str]) -> list[onnx.NodeProto]:
    """The last node gives the result. An absent zero point counts as 0."""
    offset, wide, moved, result = itertools.islice(names, 4)
    nodes = [helper.make_node("Constant", [], [offset], value=numpy_helper.from_array(np.array(128, np.int32)))]
    if name:
        nodes.append(helper.make_node("Cast", [name], [wide], to=TensorProto.INT32))
        nodes.append(helper.make_node("Add", [wide, offset], [moved]))
    return [*nodes, helper.make_node("Cast", [moved if name else offset], [result], to=TensorProto.UINT8)]
