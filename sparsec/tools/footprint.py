"""The peak memory and start-up time of a fresh process that loads a model and runs it once.

Run as a program, this file is that process. It imports only the runtime that it measures.
"""

import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Footprint:
    peak_bytes: int
    first_answer_seconds: float  # from the start of Python


def measure_footprint(model: Path, inputs: Path, threads: int) -> Footprint | None:
    """`model` is a module's folder or an ONNX file, and `inputs` holds its arrays in order. None if it fails."""
    command = [sys.executable, "-P", __file__, str(model), str(inputs), str(threads)]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), *sys.path]))
    }
    start = time.monotonic()
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode:
        return None
    peak, end = process.stdout.split()[-2:]
    return Footprint(int(peak), float(end) - start)


def _load_and_run(model: str, inputs: str, threads: str) -> None:
    if Path(model).is_dir():
        from sparsec.runtime.module import load

        runner = load(model, int(threads))
    else:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(threads)
        runner = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    arrays = np.load(inputs)
    runner.run(None, {port.name: arrays[f"arr_{number}"] for number, port in enumerate(runner.get_inputs())})
    end = time.monotonic()
    # Not getrusage, whose peak is inherited from the parent.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(1024 * int(kilobytes), end)


if __name__ == "__main__":
    _load_and_run(*sys.argv[1:])
