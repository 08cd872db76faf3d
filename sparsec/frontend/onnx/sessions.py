"""Open a model in onnxruntime, which folds constants, checks exports, and is the reference and the peer."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

PORTABLE_IR_VERSION = 10

_FATAL_ONLY = 4


def serialised(model: Path | bytes | onnx.ModelProto) -> bytes:
    if isinstance(model, onnx.ModelProto):
        return model.SerializeToString()
    return model.read_bytes() if isinstance(model, Path) else model


def open_session(
    model: Path | bytes | onnx.ModelProto,
    threads: int,
    optimised: bool = True,
    config: Mapping[str, str] | None = None,
    patch: bytes = b"",
    **settings: Any,
) -> Any:
    """Protobuf merges messages that follow one another, so the patch is simply appended to the model."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # compiling must not report to anyone
    import onnxruntime  # here, since a missing or broken one only means that verification cannot run

    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimised else levels.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    for name, value in settings.items():
        setattr(options, name, value)
    for name, value in (beside(model) | dict(config or {})).items():
        options.add_session_config_entry(name, value)

    def load(extra: bytes) -> Any:
        whole = str(model) if isinstance(model, Path) and not extra else serialised(model) + extra
        return onnxruntime.InferenceSession(whole, options, providers=["CPUExecutionProvider"], enable_fallback=False)

    try:
        return load(patch)
    except Exception as error:  # onnxruntime's errors have no common base
        if "IR version" not in str(error):  # onnx stamps its own, often newer than onnxruntime's
            raise
    return load(patch + onnx.ModelProto(ir_version=PORTABLE_IR_VERSION).SerializeToString())


def beside(model: object) -> dict[str, str]:
    """The setting that finds a file's external data."""
    folder = "session.model_external_initializers_file_folder_path"
    return {folder: str(model.parent)} if isinstance(model, Path) else {}
