"""The bundle's jobs. Each yields records: what was run, its error and tolerance, and its time if it was timed."""

import statistics
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

import sparsec

from . import peers, sanitizer, whole
from .cases import Packed, format_from, make_input, make_weight, relative_error
from .summary import Record

_MOST_TOKENS = {
    "token": 16,
    "steps": 16,
    "rows": 128,
    "split": 128,
}  # beyond these, a family only wastes the GPU's time


def trial(folder: Path, job: Record, repeats: int) -> Iterator[Record]:
    """Every schedule of one format at one shape."""
    module, stored = sparsec.load(folder / job["module"]), format_from(job["format"])
    for pattern in job["patterns"]:
        packed = Packed(stored, make_weight(pattern, *job["shape"], stored.dtype))
        for tokens in job["tokens"]:
            x = make_input(tokens, job["shape"][1], stored.dtype)
            x = np.abs(x) if pattern == "positive" else x
            error_of = packed.checker(x, job["normed"])
            for number, name in enumerate(job["schedules"]):
                if job["timed"] and tokens > _MOST_TOKENS.get(name.split("_")[-2], tokens):
                    continue
                feed = packed.feed(x, number)
                record = _case(job, name, pattern, tokens) | {"error": error_of(module.run(None, feed)[number])}
                record |= {"normed": job["normed"], "format": job["format"], "load": asdict(packed.load)}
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


def _case(job: Record, name: str, pattern: str, tokens: int) -> Record:
    case = {"shape": job["shape"], "half": job["half"], "pattern": pattern, "tokens": tokens}
    return {"name": name, **case, "tolerance": job["tolerance"]}


JOBS = {
    "trial": trial,
    "peer": peer,
    "model": whole.model,
    "pytorch": whole.pytorch,
    "onnxruntime": whole.onnxruntime,
    "sanitizer": sanitizer.sanitize,
}
