"""Verification's time limit, and Ctrl-C while onnxruntime is running."""

import math
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sparsec.runtime.module import Module, with_draws_held

SECONDS_A_RUN = 60.0


def run_module(module: Any, names: Sequence[str], feeds: Mapping[str, Any], is_random: bool = False) -> Any:
    """Raises TimeoutError. A random model gets the draw that `Reference` has."""
    if isinstance(module, Module):
        # The caller's own handle must get no deadline.
        module = with_draws_held(module) if is_random else module.with_threads(module.threads)
        module._library().watch(threading.current_thread(), time.monotonic() + SECONDS_A_RUN)
    return module.run(names, feeds)


def run_session(session: Any, names: Sequence[str], feeds: Mapping[str, Any], seconds: float = math.inf) -> Any:
    """Raises TimeoutError. This thread only waits, so that it can take a signal and tell onnxruntime to stop."""
    import onnxruntime

    options = onnxruntime.RunOptions()
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(session.run, names, dict(feeds), options).result(seconds if seconds < math.inf else None)
        finally:
            options.terminate = True
