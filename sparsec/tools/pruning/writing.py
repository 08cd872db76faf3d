"""Write a model that has been read back to an ONNX file, with some of its constants replaced."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from sparsec.frontend.onnx.reading import wire
from sparsec.frontend.onnx.reading.storage import Storage
from sparsec.frontend.onnx.source import Constant, Source
from sparsec.tools.pruning.tracing import stored

_INLINE_BYTES = 2**31 - 2**26  # protobuf stops at 2 GB, and the nodes need some room
_EXTERNAL_FROM_BYTES = 1024
_SPARSE_IR_VERSION = 6
_PAGE = 4096


def data_file(path: Path) -> Path:
    return path.with_name(path.name + ".data")


def data_files_of(source: Source) -> set[Path]:
    """The external data files that hold the model's initializers."""
    if not isinstance(source.original, Path):
        return set()
    entries = (entry for tensor in _header(source).graph.initializer for entry in tensor.external_data)
    places = {entry.value for entry in entries if entry.key == "location"} - {wire.IN_PLACE}
    return {source.original.parent / place for place in places}


def write_model(source: Source, path: Path, replaced: Mapping[str, np.ndarray], sparse: Collection[str] = ()) -> None:
    """The tensors named in `sparse` become sparse initializers where that is smaller."""
    model = without_constants(source)
    dense = {}
    for name, value in {**source.constants, **replaced}.items():
        if not isinstance(value, np.ndarray) or (name in sparse and _smaller_when_sparse(value)):
            model.graph.sparse_initializer.append(_sparse_tensor(name, value))
            model.ir_version = max(model.ir_version, _SPARSE_IR_VERSION)
        else:
            dense[name] = value
    too_large = model.ByteSize() + sum(value.nbytes for value in dense.values()) > _INLINE_BYTES
    with ExitStack() as stack:
        data = stack.enter_context(data_file(path).open("wb")) if too_large else None
        for name, value in dense.items():
            tensor = numpy_helper.from_array(value, name)
            if data and len(tensor.raw_data) >= _EXTERNAL_FROM_BYTES:
                offset = data.seek(-data.tell() % _PAGE, 1)
                length = data.write(tensor.raw_data)
                onnx.external_data_helper.set_external_data(tensor, data_file(path).name, offset, length)
                tensor.ClearField("raw_data")
            model.graph.initializer.append(tensor)
    path.write_bytes(model.SerializeToString())


def whole_model(source: Source) -> onnx.ModelProto:
    """In memory, so for models under 2 GB."""
    model = without_constants(source)
    model.graph.initializer.extend(numpy_helper.from_array(stored(source, name), name) for name in source.constants)
    return model


def _header(source: Source) -> onnx.ModelProto:
    """The original, whose large tensors need not be loaded."""
    if isinstance(source.original, onnx.ModelProto):
        return source.original
    storage = Storage(source.original) if isinstance(source.original, Path) else Storage(data=source.original)
    return wire.parse(storage.model)


def without_constants(source: Source) -> onnx.ModelProto:
    old = _header(source)
    computed = {name for node in source.nodes for name in node.output}
    graph = helper.make_graph(
        source.nodes,
        old.graph.name or "main",
        [value for value in old.graph.input if value.name not in source.constants],
        old.graph.output,
        doc_string=old.graph.doc_string,
        value_info=[value for value in old.graph.value_info if value.name in computed],
    )
    kept = ("producer_name", "producer_version", "domain", "model_version", "doc_string", "metadata_props")
    return onnx.ModelProto(
        graph=graph,
        ir_version=max(old.ir_version, 4),  # before 4, initializers had to be inputs too
        opset_import=[helper.make_opsetid(*entry) for entry in source.opsets.items()],
        **{field: getattr(old, field) for field in kept},
    )


def _smaller_when_sparse(value: np.ndarray) -> bool:
    return bool(np.count_nonzero(value) * (value.itemsize + np.dtype(np.int64).itemsize) < value.nbytes)


def _sparse_tensor(name: str, value: Constant) -> onnx.SparseTensorProto:
    if isinstance(value, np.ndarray):
        positions = np.flatnonzero(value)
        values = value.reshape(-1)[positions]
    else:
        positions = np.ravel_multi_index(value.coords, value.shape)
        order = np.argsort(positions)
        positions, values = positions[order], value.data[order]
    indices = numpy_helper.from_array(positions.astype(np.int64), name + ".indices")
    return helper.make_sparse_tensor(numpy_helper.from_array(values, name), indices, value.shape)
