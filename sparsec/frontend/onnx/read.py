"""Read an ONNX model from a path, bytes or a proto, and check that it is whole."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from sparsec.errors import ModelError, OptionError, UnsupportedError
from sparsec.frontend.onnx.reading import impostors, limits, order, tensors, wire
from sparsec.frontend.onnx.reading.flatten import Flattener, domain_of
from sparsec.frontend.onnx.reading.storage import Storage
from sparsec.frontend.onnx.source import Constant, Port, Source
from sparsec.runtime.manifest import Metadata

Model = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto


def read_model(model: Model) -> Source:
    """A proto is only read, never changed."""
    original: Path | bytes | onnx.ModelProto
    if isinstance(model, str | os.PathLike):
        label = os.fsdecode(model)
        original = Path(os.path.expanduser(label)).absolute()  # noqa: PTH111  Path.expanduser raises for "~name"
    elif isinstance(model, bytes | bytearray | memoryview):
        label, original = "the model", bytes(model)
    elif isinstance(model, onnx.ModelProto):
        label, original = "the model", model
    else:
        raise OptionError(
            f"the model must be a path, bytes or an onnx.ModelProto, not {type(model).__name__}; "
            "export a framework's model to ONNX first"
        )
    try:
        return _read(label, original)
    except (ModelError, UnsupportedError) as error:
        if not isinstance(original, Path):
            raise
        raise type(error)(f"{label}: {error}") from error.__cause__


def _read(label: str, original: Path | bytes | onnx.ModelProto) -> Source:
    if isinstance(original, onnx.ModelProto):
        storage, model = Storage(), original
    else:
        storage = _open(original) if isinstance(original, Path) else Storage(data=original)
        model = _parse(storage.model)
        if isinstance(original, Path) and not original.is_file():
            original = bytes(storage.model)  # a pipe cannot be read twice
    if not model.graph.output:
        raise ModelError("the graph has no outputs")
    opsets = _opsets(model)
    flat = Flattener(model, storage)
    _check_nodes(flat.nodes, opsets)
    inputs = tuple(_port("input", value) for value in model.graph.input if value.name not in flat.constants)
    outputs = tuple(_port("output", value) for value in model.graph.output)
    size = len(storage.model) or _size(model)
    storage.release()
    return Source(
        label=label,
        nodes=tuple(flat.nodes),
        constants=flat.constants,
        inputs=inputs,
        outputs=outputs,
        opsets=opsets,
        original=original,
        file_bytes=size + storage.external_bytes,
        release=storage.release,
        metadata=_metadata(model),
        overridable=tuple(_overridable(model, flat.constants)),
    )


def _overridable(model: onnx.ModelProto, constants: Mapping[str, Constant]) -> Iterator[Port]:
    """Before IR version 4, every initializer had to be listed as an input, so that meant nothing."""
    for value in model.graph.input if model.ir_version >= 4 else ():
        if (default := constants.get(value.name)) is not None:
            declared = tuple(map(_dimension, value.type.tensor_type.shape.dim))
            yield Port(value.name, default.dtype.name, declared if len(declared) == default.ndim else default.shape)


def _metadata(model: onnx.ModelProto) -> Metadata:
    def text(value: str | bytes) -> str:  # protobuf gives bytes for what is no UTF-8
        return value if isinstance(value, str) else value.decode(errors="replace")

    words = (model.producer_name, model.graph.name, model.graph.doc_string, model.domain, model.doc_string)
    producer, name, about_graph, domain, about = map(text, words)
    custom = {text(entry.key): text(entry.value) for entry in model.metadata_props}
    return Metadata(producer, name, about_graph, domain, about, model.model_version, custom)


def _open(path: Path) -> Storage:
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            inside = sorted(file.name for file in path.glob("*.onnx"))[:5]
            hint = f"; pass one of the files in it: {', '.join(inside)}" if inside else ""
            if (path / "manifest.json").exists():
                hint = "; it looks like a compiled module, which sparsec.load and `sparsec run` take"
            raise ModelError(f"this is a folder, not an ONNX file{hint}")
        if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode)):
            raise ModelError("this is not a regular file")
        return Storage(path)
    except FileNotFoundError:
        raise ModelError("no such file") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the file: {getattr(error, 'strerror', error)}") from error


def _parse(data: memoryview) -> onnx.ModelProto:
    if not data:
        raise ModelError("the file is empty; export or download it again")
    try:
        model = wire.parse(data)
    except (DecodeError, UnicodeDecodeError) as error:
        reason = f"this is not an ONNX model, or a truncated or damaged one ({error})"
        raise ModelError(impostors.identify(data) or reason) from error
    if not model.HasField("graph"):
        raise ModelError(impostors.identify(data) or "this is not an ONNX model, or a truncated one: it has no graph")
    return model


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    if not model.opset_import:
        if not 0 < model.ir_version < 3:
            raise ModelError("the model declares no opset; the file may be truncated")
        return {"": 1}
    opsets: dict[str, int] = {}
    for holder in (*model.functions, model):
        opsets |= {domain_of(entry.domain): entry.version for entry in holder.opset_import}
    for domain, version in opsets.items():
        if not isinstance(domain, str) or not 0 <= version < 2**31:
            raise ModelError(f"the model declares the invalid opset {version} of the domain {domain!r}")
    if opsets.get("", 0) > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(
            f"the model uses opset {opsets['']}, and the installed onnx package knows {newest} at most; "
            "upgrade onnx, or export with a lower opset"
        )
    return opsets


def _check_nodes(nodes: Iterable[onnx.NodeProto], opsets: dict[str, int]) -> None:
    """Hold each standard node to its schema, so that converters can rely on its inputs and attributes."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = opsets
    for node in nodes:
        if graphs := list(order.subgraphs(node)):
            for graph in graphs:
                _check_nodes(graph.node, opsets)
        elif node.domain:
            continue
        elif "" not in opsets:
            raise ModelError("the model uses standard operators but declares no opset for them")
        elif onnx.defs.has(node.op_type, opsets[""]):
            try:
                onnx.checker.check_node(node, context)
            except (onnx.checker.ValidationError, UnicodeDecodeError) as error:
                if "deprecated" not in str(error):  # onnxruntime still runs those
                    raise ModelError(f"{order.describe(node)} is invalid: {str(error).splitlines()[0]}") from error


def _port(role: str, value: onnx.ValueInfoProto) -> Port:
    what = f"the {role} {value.name!r}"
    kind = value.type.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        kind = kind.removesuffix("_type").replace("_", " ")
        raise UnsupportedError(f"{what} is of {kind} type; only dense tensors can be inputs and outputs")
    tensor = value.type.tensor_type
    if not tensor.elem_type and role == "input":
        raise ModelError(f"{what} has no type")
    dtype = tensors.dtype_of(what, tensor.elem_type).name if tensor.elem_type else ""
    if not tensor.HasField("shape"):
        return Port(value.name, dtype, None)
    shape = tuple(map(_dimension, tensor.shape.dim))
    limits.check_shape(what, [size if isinstance(size, int) else 1 for size in shape])
    return Port(value.name, dtype, shape)


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    """Converters write an unknown size as -1 or "?", and two of those need not be equal."""
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    name = dimension.dim_param
    return name if isinstance(name, str) and name not in ("", "?", "-1", "None") else None


def _size(model: onnx.ModelProto) -> int:
    """Piece by piece, since protobuf serialises a message to measure it, and cannot past 2 GB."""
    graph = model.graph
    return sum(part.ByteSize() for parts in (graph.node, graph.initializer, graph.sparse_initializer) for part in parts)
