"""Keep a run going, and within its time. A kernel's fault ruins its process's CUDA context, so workers do the jobs."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from .results import Results
from .summary import Record, is_failure
from .worker import FOLDER, MARK


def supervise(jobs: Sequence[Record], repeats: int, deadline: float, results: Results) -> None:
    waiting = deque(jobs)
    try:
        while waiting and time.monotonic() < deadline:
            with _worker(waiting, repeats) as lines:
                trouble = None
                while waiting and not trouble:
                    job = waiting[0]
                    print(
                        f"[{len(jobs) - len(waiting) + 1}/{len(jobs)}] {job['stage']}: {job['name']}", file=sys.stderr
                    )
                    trouble = _follow(lines, min(deadline, time.monotonic() + job["most_seconds"]), results)
                    if trouble and time.monotonic() >= deadline:
                        break
                    if trouble:
                        results.add({"name": job["name"], "failure" if "module" in job else "note": trouble})
                    waiting.popleft()
                    results.save()
    finally:
        if waiting:
            stages = ", ".join(dict.fromkeys(job["stage"] for job in waiting))
            results.add({"name": "out of time", "note": f"{len(waiting)} jobs are left, of {stages}"})
        results.save()


def _follow(lines: queue.SimpleQueue[str], until: float, results: Results) -> str | None:
    """Take one job's records. The result is what kept it from ending."""
    said = ""
    while time.monotonic() < until:
        with suppress(queue.Empty):
            if not (line := lines.get(timeout=max(until - time.monotonic(), 0))):
                return f"its process ended: {said.strip()}"
            if not line.startswith(MARK):
                said = (said + line)[-1000:]
            elif "done" in (record := json.loads(line.removeprefix(MARK))):
                return None
            else:
                results.add(record)
                if is_failure(record):
                    print(f"FAILED {record}", file=sys.stderr)
    return "it did not end in its time"


@contextmanager
def _worker(jobs: Sequence[Record], repeats: int) -> Iterator[queue.SimpleQueue[str]]:
    """Yields its lines, and then an empty one. It ends with all that it has started, such as PyTorch's compilers."""
    command = [
        sys.executable,
        "-m",
        "device.worker",
        str(repeats),
        str(sys.maxsize),
        *(str(job["number"]) for job in jobs),
    ]
    environment, lines = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}, queue.SimpleQueue[str]()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    process = subprocess.Popen(command, cwd=FOLDER, env=environment, start_new_session=True, **pipes)

    def read() -> None:
        for line in process.stdout or ():
            lines.put(line)
        lines.put("")

    threading.Thread(target=read, daemon=True).start()
    try:
        yield lines
    finally:
        os.killpg(process.pid, signal.SIGKILL)  # it has not been awaited, so the number is still its own
        process.wait()
