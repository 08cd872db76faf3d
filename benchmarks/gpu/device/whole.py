"""The jobs on whole models. Times are by the wall clock, from the call until the answer is complete."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import sparsec

from . import peers
from .cases import relative_error
from .summary import Record

_WARMING_CALLS = 5  # they allocate memory, and build graphs
_CALLS_A_REPEAT = 10


def model(folder: Path, job: Record, repeats: int) -> Iterator[Record]:
    """A module: launch by launch, as a CUDA graph, and on PyTorch's tensors."""
    module, torch, (feed, expected) = sparsec.load(folder / job["module"]), peers.torch_on_gpu(), _arrays(folder, job)

    def record(way: str, feed: dict[str, Any], fetch: Callable[[Any], Any], timed: bool) -> Record:
        times = {"seconds": _wall_time(lambda: module.run(None, feed), repeats)} if timed else {}
        return _case(job, way) | times | {"error": _error([fetch(each) for each in module.run(None, feed)], expected)}

    yield record("launches", feed, np.asarray, False)
    yield record("graph", feed, np.asarray, job["timed"])
    if torch:
        tensors = {name: torch.from_numpy(array).cuda() for name, array in feed.items()}
        yield record("dlpack", tensors, lambda output: torch.from_dlpack(output).cpu().numpy(), job["timed"])


def pytorch(folder: Path, job: Record, repeats: int) -> Iterator[Record]:
    """The compiled form uses CUDA graphs too."""
    if not (torch := peers.torch_on_gpu()):
        yield {"name": "peers", "note": "PyTorch with CUDA is not installed"}
        return
    yield from time_pytorch(torch, "cuda", job, *_arrays(folder, job), repeats)


def time_pytorch(
    torch: Any, device: str, job: Record, feed: dict[str, np.ndarray], expected: list[np.ndarray], repeats: int
) -> Iterator[Record]:
    from .torch_networks import NETWORKS

    kind, *sizes = job["network"]
    eager = NETWORKS[kind](*sizes).to(device, torch.float16 if job["half"] else torch.float32).eval()
    tensors = [torch.from_numpy(array).to(device) for array in feed.values()]

    def call(network: Any) -> Any:
        with torch.no_grad():
            answer = network(*tensors)
        getattr(torch, device).synchronize()
        return answer

    for way in ("PyTorch eager", "PyTorch compiled"):
        network = eager if way.endswith("eager") else torch.compile(eager, mode="reduce-overhead")
        seconds = _wall_time(partial(call, network), repeats)
        yield _case(job, way) | {"seconds": seconds, "peer_error": _error([call(network).cpu().numpy()], expected)}


def onnxruntime(folder: Path, job: Record, repeats: int) -> Iterator[Record]:
    feed, _ = _arrays(folder, job)
    for way, tf32 in (("onnxruntime", False), ("onnxruntime with tf32", True)):
        try:
            session = peers.onnxruntime_on_gpu((folder / job["onnx"]).read_bytes(), tf32)
            outcome: Record = {"seconds": _wall_time(partial(session.run, None, feed), repeats)}
        except Exception as error:  # onnxruntime's errors have no narrower base
            outcome = {"note": str(error)[:300]}
        yield _case(job, way) | outcome


def _arrays(folder: Path, job: Record) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    with np.load(folder / job["arrays"]) as file:
        arrays = [file[f"arr_{at}"] for at in range(len(file))]
    return dict(zip(job["inputs"], arrays, strict=False)), arrays[len(job["inputs"]) :]


def _case(job: Record, way: str) -> Record:
    return {"name": job["model"], "way": way, "tolerance": job["tolerance"]}


def _error(outputs: list[np.ndarray], expected: list[np.ndarray]) -> float:
    return max(relative_error(got, right) for got, right in zip(outputs, expected, strict=True))


def _wall_time(call: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(_WARMING_CALLS + _CALLS_A_REPEAT * repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[_WARMING_CALLS:])
