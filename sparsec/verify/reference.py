"""onnxruntime, set up to give the file's plain meaning in little memory."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from sparsec.frontend.onnx.source import Source
from sparsec.verify.patience import run_session

Feeds = Mapping[str, np.ndarray]

PORTABLE_IR_VERSION = 10
# Without VNNI, onnxruntime's kernels for these lose the sums that pass 16 bits, unless it is told to take care.
_SATURATING = (
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
    "QAttention",
    "QGemm",
    "QLinearMatMul",
    "QLinearConv",
)


class Unavailable(Exception):
    """There is no reference answer, for this model or for these inputs."""


class Reference:
    def __init__(
        self, source: Source, probes: Sequence[str] = (), constants: Feeds | None = None, seconds: float = math.inf
    ) -> None:
        """`probes` are inner values that `run` is to return as well. `constants` replace the file's own.

        After one run has taken more than `seconds`, no other is tried.
        """
        self._seconds, self._gave_up = seconds, False
        _check_memory(source)
        source.release()
        self._names = list(dict.fromkeys([*(port.name for port in source.outputs), *probes]))
        patch = onnx.ModelProto()
        for name, array in (constants or {}).items():
            patch.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        for name in self._names[len({port.name for port in source.outputs}) :]:
            patch.graph.output.add(name=name)
        try:
            try:
                self._session = _session(source, patch)
            except Exception as error:
                if "IR version" not in str(error):
                    raise
                patch.ir_version = PORTABLE_IR_VERSION  # onnx stamps its own, often newer than onnxruntime's
                self._session = _session(source, patch)
        except Exception as error:  # onnxruntime's errors have no common base
            raise Unavailable(f"onnxruntime cannot load the model: {_brief(error)}") from error

    def run(self, feeds: Feeds) -> dict[str, np.ndarray]:
        try:
            if not self._gave_up:
                return dict(
                    zip(self._names, run_session(self._session, self._names, feeds, self._seconds), strict=True)
                )
        except TimeoutError:
            self._gave_up = True
        except Exception as error:
            raise Unavailable(f"onnxruntime cannot run the model: {_brief(error)}") from error
        raise Unavailable(f"one run in onnxruntime takes more than {self._seconds:g} s")


def _session(source: Source, patch: onnx.ModelProto) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # compiling must not report to anyone
    import onnxruntime  # here, since a missing or broken one only means that verification cannot run

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.intra_op_num_threads = len(os.sched_getaffinity(0))  # left to itself it would pin its threads
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if any(node.op_type in _SATURATING for node in source.nodes):
        options.add_session_config_entry("session.x64quantprecision", "1")  # an optimiser of this level obeys it
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED

    original, extra = source.original, patch.SerializeToString()
    model: str | bytes
    # Protobuf merges messages that follow one another, so the patch is simply appended.
    if isinstance(original, onnx.ModelProto):
        model = original.SerializeToString() + extra
    elif isinstance(original, Path) and extra:
        model = original.read_bytes() + extra
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(original.parent))
    else:
        model = str(original) if isinstance(original, Path) else original + extra
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def _check_memory(source: Source) -> None:
    expanded = sum(
        math.prod(value.shape) * value.dtype.itemsize
        for value in source.constants.values()
        if not isinstance(value, np.ndarray)
    )
    if expanded > 1 << 30:
        raise Unavailable(f"onnxruntime would expand the sparse weights to {expanded / 1e9:,.1f} GB")


def _brief(error: Exception) -> str:
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:150]} ... {text[-240:]}"
