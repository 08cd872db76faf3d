"""What the benchmark scripts share: get and compile a model, time and check it beside its peers, and print a table."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import sparsec
from sparsec.tools.output import drafting
from sparsec.tools.timing import onnxruntime_session, time_interleaved

Model = str | os.PathLike[str] | onnx.ModelProto
Feed = Mapping[str, np.ndarray]

_MODELS = Path(__file__).parent.parent / "models"


@dataclass(frozen=True)
class Result:
    seconds: dict[str, float]  # the median of each engine
    error: float  # the largest difference from onnxruntime, over the largest output value

    def speed_up(self, engine: str = "sparsec") -> float:
        return self.seconds["onnxruntime"] / self.seconds[engine]


def compare(
    model: Model, module: sparsec.Module, feed: Feed, threads: int = 1, seconds: float = 6.0, int8: Path | None = None
) -> Result:
    """OpenVINO takes part when it is installed, and onnxruntime once more if it is given a quantised file."""
    session, module = onnxruntime_session(model, threads), module.with_threads(threads)
    calls: dict[str, Callable[[], object]] = {
        "onnxruntime": partial(session.run, None, feed),
        "sparsec": partial(module.run, None, feed),
    }
    if int8:
        calls["int8"] = partial(onnxruntime_session(int8, threads).run, None, feed)
    if importlib.util.find_spec("openvino"):
        calls["OpenVINO"] = _openvino(model, feed, threads)
    pairs = zip(module.run(None, feed), session.run(None, feed), strict=True)
    error = max(float(np.abs(got - right).max() / np.abs(right).max()) for got, right in pairs if right.any())
    return Result({name: timing.median for name, timing in time_interleaved(calls, seconds).items()}, error)


class Table:
    """Prints Markdown, a row as soon as it is measured. Every speed-up is over onnxruntime on the case's own file."""

    def __init__(self) -> None:
        print(machine(), end="\n\n")
        print("| case | onnxruntime, ms | sparsec, ms | speed-up | target | int8's | OpenVINO's | error |")
        print("| --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: |")

    def add(self, case: str, result: Result, target: float | None = None) -> None:
        times = (f"{1e3 * result.seconds[engine]:.3g}" for engine in ("onnxruntime", "sparsec"))
        peers = (f"{result.speed_up(peer):.2f}" if peer in result.seconds else "" for peer in ("int8", "OpenVINO"))
        cells = (case, *times, f"{result.speed_up():.2f}", f"{target or ''}", *peers, f"{result.error:.1e}")
        print(f"| {' | '.join(cells)} |", flush=True)


def machine() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = name[1] if name else platform.machine()
    return f"{processor}, sparsec {sparsec.__version__}, onnxruntime {importlib.metadata.version('onnxruntime')}"


def model_arguments(description: str, **files: str) -> argparse.Namespace:
    """The command line of a script that times the models of `model_file`. `files` are more options, with their help."""
    parser = argparse.ArgumentParser(description=description)
    for name, text in files.items():
        parser.add_argument(f"--{name}", type=Path, required=True, help=text)
    parser.add_argument("folder", nargs="?", type=Path, default=_MODELS / "downloads")
    parser.add_argument("--only", default="", help="the cases whose name contains this")
    parser.add_argument("--arch", help="such as x86-64-v3")
    parser.add_argument("--seconds", type=float, default=6.0, help="for each case, which has five rounds at least")
    return parser.parse_args()


def model_file(name: str, zeros: int, folder: Path) -> Path:
    """With this percentage of zeros. models/make.py makes it if the folder lacks it."""
    path = folder / (f"{name}-{zeros}.onnx" if zeros else f"{name}.onnx")
    if not path.exists():
        sparsity = [str(zeros / 100)] * bool(zeros)
        make = [sys.executable, _MODELS / "make.py", name, "--folder", folder, "--sparsity", *sparsity]
        subprocess.run(make, check=True, stdout=sys.stderr)
    return path


def int8_file(name: str, folder: Path) -> Path:
    """What a user gets who only quantises the dense model, with onnxruntime's `quantize_dynamic`."""
    path = folder / f"{name}-int8.onnx"
    if not path.exists():
        from onnxruntime.quantization import quantize_dynamic

        with drafting(path) as draft:
            quantize_dynamic(model_file(name, 0, folder), draft, per_channel=True, op_types_to_quantize=["MatMul"])
    return path


def compile_afresh(model: Path, *arguments: str | Path) -> tuple[float, resource.struct_rusage]:
    """The seconds and resources of a new Python whose arguments compile the model, with nothing cached."""
    start, environment = time.perf_counter(), os.environ | {"SPARSEC_CACHE_DIR": ""}
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"compiling {model} failed")
    return time.perf_counter() - start, usage


def _openvino(model: Model, feed: Feed, threads: int) -> Callable[[], object]:
    import openvino

    core = openvino.Core()
    network = core.read_model(model.SerializeToString() if isinstance(model, onnx.ModelProto) else os.fspath(model))
    network.reshape({name: list(array.shape) for name, array in feed.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    return partial(core.compile_model(network, "CPU", settings).create_infer_request().infer, dict(feed))
