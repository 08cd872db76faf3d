"""What a module costs to make and to start: compile time and memory, first answer, peak memory, and call overhead.

python benchmarks/deployment.py models/downloads
"""

import argparse
import os
import statistics
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from harness import compile_afresh, machine
from onnx import helper, numpy_helper

import sparsec
from sparsec.tools.footprint import measure_footprint
from sparsec.tools.timing import onnxruntime_session

MB = 1e6
STARTS = 5


def start_up(model: Path, folder: Path, inputs: Path) -> list[tuple[float, float]]:
    """The median seconds and peak bytes of onnxruntime and of sparsec, in turn, on one thread and 1x128 tokens."""
    tokens = np.random.default_rng(0).integers(1000, 20_000, (1, 128))
    names = [port.name for port in sparsec.load(folder).get_inputs()]
    np.savez(inputs, *(tokens if name == "input_ids" else np.full_like(tokens, "mask" in name) for name in names))
    rounds = [[measure_footprint(path, inputs, 1) for path in (model, folder)] for _ in range(STARTS)]
    return [
        (statistics.median(run.first_answer_seconds for run in runs), statistics.median(run.peak_bytes for run in runs))
        for runs in zip(*rounds, strict=True)
    ]


def tiny_model(width: int) -> onnx.ModelProto:
    weight = numpy_helper.from_array(np.eye(width, dtype=np.float32), "w")
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Relu", ["h"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width]) for name in "xy")
    graph = helper.make_graph(nodes, "tiny", [x], [y], [weight])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def call_seconds(runner: sparsec.Module, feed: dict[str, np.ndarray]) -> float:
    return statistics.median(timeit.repeat(partial(runner.run, None, feed), number=1000, repeat=21)) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, help="the folder that holds bert-base-90.onnx")
    model = parser.parse_args().models / "bert-base-90.onnx"
    print(machine(), end="\n\n")
    print("| | onnxruntime | sparsec |\n| --- | ---: | ---: |")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model.sparsec")
        seconds, usage = compile_afresh(model, "-m", "sparsec.cli", "compile", model, "-o", folder)  # verifies too
        peak = 1024 * usage.ru_maxrss
        print(f"| compile, s | | {seconds:.1f} |")
        print(f"| compile's peak memory, in file sizes | | {peak / model.stat().st_size:.1f} |")
        theirs, ours = start_up(model, folder, Path(scratch, "inputs.npz"))
        print(f"| start of Python to first answer, s | {theirs[0]:.2f} | {ours[0]:.2f} |")
        print(f"| peak memory of that process, MB | {theirs[1] / MB:.0f} | {ours[1] / MB:.0f} |")
        os.environ["SPARSEC_CACHE_DIR"] = str(Path(scratch, "cache"))
        sparsec.compile(tiny_model(8))  # pays for importing TVM and building the C runtime
        start = time.monotonic()
        module = sparsec.compile(tiny_model(16), threads=1)
        print(f"| compile one 16x16 layer, s | | {time.monotonic() - start:.2f} |")
    feed = {"x": np.ones((1, 16), np.float32)}
    calls = [1e6 * call_seconds(runner, feed) for runner in (onnxruntime_session(tiny_model(16), 1), module)]
    print(f"| one call of it, µs | {calls[0]:.1f} | {calls[1]:.1f} |")


if __name__ == "__main__":
    main()
