"""Operators that ONNX itself defines in terms of simpler ones, and the check that all others are known."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from sparsec.errors import UnsupportedError
from sparsec.frontend.onnx.node import NEWEST_OPSET, Node
from sparsec.frontend.onnx.reading.order import all_nodes
from sparsec.frontend.onnx.registry import MICROSOFT, converters
from sparsec.frontend.onnx.values import Value

_QUANTISATION_LEFT_OUT = {
    "MatMulBnb4": "bitsandbytes' FP4 and NF4",
    "MatMulFpQ4": "onnxruntime's retired packed 4-bit blocks",
    "QuantizeBFP": "block floating point",
    "DequantizeBFP": "block floating point",
    "QuantizeWithOrder": "cuBLAS's ordered int8",
    "DynamicQuantizeLSTM": "a dynamically quantised LSTM",
    "QMoE": "a quantised mixture of experts",
}
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Body:
    nodes: list[onnx.NodeProto]
    inputs: list[str]
    outputs: list[str]  # empty where the node does not ask for one
    arguments: dict[str, Value]
    opsets: dict[str, int]


def schema_of(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def has_body(schema: onnx.defs.OpSchema | None) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def check_supported(nodes: Iterable[onnx.NodeProto], opsets: Mapping[str, int]) -> None:
    """One error lists every operator that cannot be imported."""
    users = defaultdict(list)
    for node in all_nodes(nodes):
        users[node.domain, node.op_type].append(node.name or next(iter(node.output), ""))
    lines = []
    for (domain, op_type), names in users.items():
        schema = schema_of(domain, op_type, opsets.get(domain, 1))
        if schema is not None and schema.since_version > NEWEST_OPSET:
            op_type = f"{op_type} version {schema.since_version}"
        elif (domain, op_type) in converters() or has_body(schema):
            continue
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
        lines.append(f"  {op_type} (domain {domain or 'ai.onnx'}) in node{'s' * (len(names) > 1)} {shown}{more}")
        if domain == MICROSOFT and (scheme := _QUANTISATION_LEFT_OUT.get(op_type)):
            lines[-1] += (
                f", which uses a quantisation scheme that sparsec does not support: {scheme}. "
                "Quantise to QDQ, dynamic int8 or MatMulNBits instead."
            )
    if any(domain == "com.microsoft.nchwc" for domain, _ in users):
        lines.append(
            "onnxruntime saved this file with a layout for one processor, which the file does not record. "
            "Compile the original, or save it again at the level ORT_ENABLE_EXTENDED."
        )
    if lines:
        raise UnsupportedError(
            "\n".join(
                [
                    "The model uses operators that sparsec cannot compile:",
                    *lines,
                    "docs/operators.md lists those it can.",
                ]
            )
        )


def expand(node: Node) -> Body | None:
    """The operator's function body, with this node's attributes and inputs."""
    schema = schema_of(node.proto.domain, node.type, node.opset)
    if schema is None or not has_body(schema):
        return None
    function = _function(node, schema)
    attributes = {name: known.default_value for name, known in schema.attributes.items() if known.default_value.type}
    attributes |= {attribute.name: attribute for attribute in node.proto.attribute}
    for inner in all_nodes(function.node):
        _fill_in(inner, attributes)
        inner.name = node.proto.name
    inputs = list(function.input)
    arguments = dict.fromkeys(inputs) | dict(zip(inputs, node.inputs, strict=False))
    outputs = [name if node.wants(index) else "" for index, name in enumerate(function.output)]
    return Body(list(function.node), inputs, outputs, arguments, {o.domain: o.version for o in function.opset_import})


def _function(node: Node, schema: onnx.defs.OpSchema) -> onnx.FunctionProto:
    def nearest(versions: list[int]) -> int:
        return max((version for version in versions if version <= node.opset), default=min(versions))

    if versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        types = [_type_of(node, index).SerializeToString() for index in range(len(node.inputs))]
        build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        data = build(nearest(versions), node.proto.SerializeToString(), types)
    else:
        data = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))  # type: ignore[attr-defined]
    if not data:
        raise UnsupportedError("has attributes or inputs for which ONNX defines no function body")
    return onnx.FunctionProto.FromString(data)


def _type_of(node: Node, index: int) -> onnx.TypeProto:
    if not node.has(index):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in node.shape(index)]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(node.dtype(index))), shape)


def _fill_in(node: onnx.NodeProto, attributes: Mapping[str, onnx.AttributeProto]) -> None:
    for attribute in list(node.attribute):
        if reference := attribute.ref_attr_name:
            name = attribute.name
            if reference in attributes:
                attribute.CopyFrom(attributes[reference])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
