"""Give an exported file the names that its user knows: of inputs, dynamic sizes and layers."""

import ast
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

import onnx
from onnx import helper

from sparsec.frontend.onnx.context import LIMIT_KEY
from sparsec.frontend.pytorch.call import Call, as_array

_SCOPES = "pkg.torch.onnx.name_scopes"
_WRAPPER = re.compile(r"^/model(/model\.(?=\d)|[./])")  # Flat's attribute, which a Sequential's children repeat


def name_parts(call: Call, path: Path) -> None:
    model = onnx.load(path, load_external_data=False)
    _declare_inputs(call, model.graph)
    _declare_outputs(call, model.graph)
    _name_nodes(model.graph)
    del model.graph.value_info[:]  # it has the exporter's names for the sizes
    if isinstance(limit := getattr(getattr(call.model, "config", None), LIMIT_KEY, None), int):
        model.metadata_props.add(key=LIMIT_KEY, value=str(limit))  # rotary positions have no table to tell it
    onnx.save(model, path)


def _declare_inputs(call: Call, graph: onnx.GraphProto) -> None:
    """Also those that the exporter dropped as unused, so that the caller's arguments stay valid."""
    exported = {value.name: value.type.tensor_type.shape.dim for value in graph.input}
    if strangers := exported.keys() - call.examples[0].keys():
        raise ValueError(f"the exporter renamed an input to {min(strangers)!r}")
    declared = []
    for name, tensor in call.examples[0].items():
        dynamic = {
            axis: size
            for axis, size in call.axes.get(name, {}).items()
            if name not in exported or not exported[name][axis].HasField("dim_value")
        }
        shape = [dynamic.get(axis, size) for axis, size in enumerate(tensor.shape)]
        declared.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(as_array(tensor).dtype), shape)
        )
    del graph.input[:]
    graph.input.extend(declared)


def _declare_outputs(call: Call, graph: onnx.GraphProto) -> None:
    """A size that follows an input's through all the examples gets its name. The compiler infers the others."""
    names = {
        tuple(example[name].shape[axis] for example in call.examples): size
        for name, axes in call.axes.items()
        for axis, size in axes.items()
    }
    for value, name in zip(graph.output, call.results[0], strict=True):
        courses = zip(*(result[name].shape for result in call.results), strict=True)
        shape = [names.get(course) if len(set(course)) > 1 else None for course in courses]
        value.CopyFrom(helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, shape))


def _name_nodes(graph: onnx.GraphProto) -> None:
    """As /encoder/layer.0/query/MatMul, whichever exporter wrote them."""
    seen: Counter[str] = Counter()
    for node in graph.node:
        name = node.name
        if scopes := next((entry.value for entry in node.metadata_props if entry.key == _SCOPES), None):
            owners = ast.literal_eval(scopes)[:-1] or [""]
            steps = [inner.removeprefix(outer + ".") for outer, inner in pairwise(owners)]
            name = "/".join(["", *steps, node.op_type])
        name = _WRAPPER.sub("/", name)
        while seen[name]:
            seen[name] += 1
            name = f"{name}_{seen[name] - 1}"
        node.name = name
        seen[name] += 1
        del node.metadata_props[:]  # stack traces, with this machine's paths
