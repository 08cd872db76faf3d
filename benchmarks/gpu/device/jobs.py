"""The bundle's jobs. Each yields records: what was run, its error and tolerance, and its time if it was timed."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import sparsec
from sparsec.formats.cuda import gpu_formats

from . import peers
from .cases import Packed, make_input, make_weight, patterns_for, relative_error, tolerance

Record = dict[str, Any]

_MOST_TOKENS_BY_ROWS = 128  # beyond this, the few-token schedules only waste the GPU's time


def trial(folder: Path, job: Record, repeats: int) -> Iterator[Record]:
    """Every schedule of one format at one shape."""
    module = sparsec.load(folder / job["module"])
    stored = next(each for each in gpu_formats(job["half"]) if repr(each) == job["format"])
    for pattern in patterns_for(stored):
        packed = Packed(stored, make_weight(pattern, *job["shape"], stored.dtype))
        for tokens in job["tokens"]:
            x = make_input(tokens, job["shape"][1], stored.dtype)
            for number, name in enumerate(job["schedules"]):
                if "_rows_" in name and tokens > _MOST_TOKENS_BY_ROWS:
                    continue
                feed = packed.feed(x, number)
                error = packed.error(x, module.run(None, feed)[number], job["normed"])
                record = _case(job, name, pattern, tokens) | {
                    "error": error,
                    "normed": job["normed"],
                    "load": asdict(packed.load),
                }
                if job["timed"]:
                    record["seconds"] = statistics.median(module.time_kernels(feed)[0].end for _ in range(repeats))
                yield record


def peer(folder: Path, job: Record, repeats: int) -> Iterator[Record]:
    """A peer that is missing, or refuses a case, is noted. That is no failure of sparsec's."""
    torch, dtype = peers.torch_on_gpu(), np.dtype(np.float16 if job["half"] else np.float32)
    if torch is None:
        yield {"name": "peers", "note": "PyTorch with CUDA is not installed"}
        return
    for pattern in job["patterns"]:
        weight = make_weight(pattern, *job["shape"], dtype)
        for tokens in job["tokens"]:
            x = make_input(tokens, job["shape"][1], dtype)
            for name in peers.peers_for(pattern):
                try:
                    seconds, answer = peers.time_peer(torch, name, weight, x, repeats)
                    outcome = {"seconds": seconds, "peer_error": relative_error(answer[:1], x[:1] @ weight.T)}
                except (RuntimeError, ValueError, TypeError, AssertionError) as error:
                    outcome = {"note": str(error)[:300]}
                yield _case(job, name, pattern, tokens) | outcome


def model(folder: Path, job: Record, repeats: int) -> Iterator[Record]:
    """A whole module: launch by launch, as a CUDA graph, on DLPack tensors, and beside onnxruntime's CUDA provider."""
    module, torch = sparsec.load(folder / job["module"]), peers.torch_on_gpu()
    with np.load(folder / job["arrays"]) as arrays:
        feed = {port.name: arrays[f"input{at}"] for at, port in enumerate(module.get_inputs())}
        expected = [arrays[f"output{at}"] for at in range(len(module.get_outputs()))]
        original = arrays["onnx"].tobytes()

    def checked(way: str, outputs: list[Any]) -> Record:
        error = max(relative_error(np.asarray(got), right) for got, right in zip(outputs, expected, strict=True))
        return {"name": job["name"], "way": way, "error": error, "tolerance": job["tolerance"]}

    yield checked("launches", module.run(None, feed))
    seconds = _wall_time(lambda: module.run(None, feed), repeats)
    yield checked("graph", module.run(None, feed)) | {"seconds": seconds}
    if torch:
        tensors = {name: torch.from_numpy(array).cuda() for name, array in feed.items()}
        yield checked("dlpack", [torch.from_dlpack(each).cpu() for each in module.run(None, tensors)])
    yield from _onnxruntime(original, job["name"], feed, repeats)


def _onnxruntime(original: bytes, name: str, feed: dict[str, np.ndarray], repeats: int) -> Iterator[Record]:
    for way, tf32 in (("onnxruntime", False), ("onnxruntime with tf32", True)):
        try:
            session = peers.onnxruntime_on_gpu(original, tf32)
            outcome: Record = {"seconds": _wall_time(partial(session.run, None, feed), repeats)}
        except Exception as error:  # onnxruntime's errors have no narrower base
            outcome = {"note": str(error)[:300]}
        yield {"name": name, "way": way} | outcome


def _case(job: Record, name: str, pattern: str, tokens: int) -> Record:
    case = {"shape": job["shape"], "half": job["half"], "pattern": pattern, "tokens": tokens}
    return {"name": name, **case, "tolerance": tolerance(job["half"])}


def _wall_time(call: Callable[[], object], repeats: int) -> float:
    """The first calls allocate memory and build the graph."""
    seconds = []
    for _ in range(3 + repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[3:])


JOBS = {"trial": trial, "peer": peer, "model": model}
