"""Time several things fairly against one another."""

import gc
import math
import os
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from sparsec.errors import OptionError, SparsecWarning
from sparsec.frontend.onnx.sessions import open_session

_TURN_SECONDS = 0.1
_UNSTEADY = 1.6  # the median over the fastest
_UNSTEADY_FROM_SECONDS = 1e-3  # shorter calls vary that much on a quiet machine too


@dataclass(frozen=True)
class Timing:
    """Seconds for one call."""

    median: float
    p95: float
    p99: float
    fastest: float
    runs: int


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], seconds: float = 3.0, min_rounds: int = 5
) -> dict[str, Timing]:
    """Warm each call up, then let them take turns for about `seconds` in all.

    Turns are short, so that a machine whose speed drifts treats all alike. A quick call repeats within its turn, the
    first time unmeasured, so that it is timed with its own data in the caches, as in a process of its own.
    """
    turn = min(_TURN_SECONDS, seconds / (min_rounds * len(calls)))
    quick = {name: min(_seconds_of(call), _seconds_of(call)) < turn / 2 for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    collecting = gc.isenabled()
    gc.disable()
    try:
        end, rounds = time.perf_counter() + seconds, 0
        while rounds < min_rounds or time.perf_counter() < end:
            for name, call in calls.items():
                turn_end = time.perf_counter() + turn
                if quick[name]:
                    call()
                samples[name].append(_seconds_of(call))
                while time.perf_counter() < turn_end:
                    samples[name].append(_seconds_of(call))
            rounds += 1
    finally:
        if collecting:
            gc.enable()
    return {name: summarise(values) for name, values in samples.items()}


def check_seconds(seconds: object) -> None:
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise OptionError(f"seconds must be a positive number; got {seconds!r}")


def warn_if_unsteady(timing: Timing) -> None:
    if timing.median > max(_UNSTEADY * timing.fastest, _UNSTEADY_FROM_SECONDS):
        message = "the times vary widely, so other programs are probably using the cores; measure again without them"
        warnings.warn(message, SparsecWarning, stacklevel=3)


def summarise(samples: list[float]) -> Timing:
    median, p95, p99 = map(float, np.percentile(samples, (50, 95, 99)))
    return Timing(median, p95, p99, min(samples), len(samples))


def onnxruntime_session(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto, threads: int
) -> onnxruntime.InferenceSession:
    """onnxruntime at its best: every optimisation, and threads that spin within a run but not into another's turn."""
    given = Path(model) if isinstance(model, str | os.PathLike) else model
    return open_session(given, threads, config={"session.force_spinning_stop": "1"})


def _seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
