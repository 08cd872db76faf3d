"""The small ONNX file through which onnxruntime runs a module: one node, of the operator in libsparsec.so."""

import onnx
from onnx import helper

from sparsec.runtime.manifest import WEIGHTS, Manifest, Port
from sparsec.runtime.tensors import numpy_dtype

_DOMAIN = "sparsec"
_IR_VERSION, _OPSET = 9, 19  # the newest that onnxruntime 1.16 reads


def onnx_file(manifest: Manifest) -> bytes:
    inputs = [port.name for port in manifest.inputs]
    results: list[str] = []
    for port in manifest.outputs:  # an output that is an input, or is listed twice, has its value already
        name = port.name
        while name in inputs or name in results:
            name += "'"
        results.append(name)
    node = helper.make_node("Module", inputs, results, "module", domain=_DOMAIN, weights=manifest.files[WEIGHTS].sha256)
    metadata = manifest.metadata
    graph = helper.make_graph(
        [node],
        metadata.graph_name or "module",
        [_value(port, port.name) for port in manifest.inputs],
        [_value(port, port.name) for port in manifest.outputs],
        doc_string=metadata.graph_description,
        value_info=[
            _value(port, name) for port, name in zip(manifest.outputs, results, strict=True) if name != port.name
        ],
    )
    model = helper.make_model(
        graph,
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET), helper.make_opsetid(_DOMAIN, 1)],
        producer_name=metadata.producer_name,
        domain=metadata.domain,
        doc_string=metadata.description,
        model_version=metadata.version,
    )
    helper.set_model_props(model, dict(metadata.custom_metadata_map))
    return model.SerializeToString()


def _value(port: Port, name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(numpy_dtype(port.dtype)), port.shape)
