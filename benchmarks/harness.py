"""What the benchmark scripts share: time a module beside its peers, check its answers, and print a table."""

import importlib.metadata
import importlib.util
import os
import platform
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import sparsec
from sparsec.tools.timing import onnxruntime_session, time_interleaved

Model = str | os.PathLike[str] | onnx.ModelProto
Feed = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Result:
    seconds: dict[str, float]  # the median of each engine
    error: float  # the largest difference from onnxruntime, over the largest output value

    def speed_up(self, engine: str = "sparsec") -> float:
        return self.seconds["onnxruntime"] / self.seconds[engine]


def compare(model: Model, module: sparsec.Module, feed: Feed, threads: int = 1, seconds: float = 6.0) -> Result:
    """OpenVINO takes part when it is installed."""
    session, module = onnxruntime_session(model, threads), module.with_threads(threads)
    calls: dict[str, Callable[[], object]] = {
        "onnxruntime": partial(session.run, None, feed),
        "sparsec": partial(module.run, None, feed),
    }
    if importlib.util.find_spec("openvino"):
        calls["OpenVINO"] = _openvino(model, feed, threads)
    pairs = zip(module.run(None, feed), session.run(None, feed), strict=True)
    error = max(float(np.abs(got - right).max() / np.abs(right).max()) for got, right in pairs if right.any())
    return Result({name: timing.median for name, timing in time_interleaved(calls, seconds).items()}, error)


class Table:
    """Prints Markdown, a row as soon as it is measured."""

    def __init__(self) -> None:
        print(machine(), end="\n\n")
        print("| case | onnxruntime, ms | sparsec, ms | speed-up | target | OpenVINO's speed-up | error |")
        print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")

    def add(self, case: str, result: Result, target: float | None = None) -> None:
        times = (f"{1e3 * result.seconds[engine]:.3g}" for engine in ("onnxruntime", "sparsec"))
        peer = f"{result.speed_up('OpenVINO'):.2f}" if "OpenVINO" in result.seconds else ""
        cells = (case, *times, f"{result.speed_up():.2f}", f"{target or ''}", peer, f"{result.error:.0e}")
        print(f"| {' | '.join(cells)} |", flush=True)


def machine() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = name[1] if name else platform.machine()
    return f"{processor}, sparsec {sparsec.__version__}, onnxruntime {importlib.metadata.version('onnxruntime')}"


def _openvino(model: Model, feed: Feed, threads: int) -> Callable[[], object]:
    import openvino

    core = openvino.Core()
    network = core.read_model(model.SerializeToString() if isinstance(model, onnx.ModelProto) else os.fspath(model))
    network.reshape({name: list(array.shape) for name, array in feed.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    return partial(core.compile_model(network, "CPU", settings).create_infer_request().infer, dict(feed))
