"""Speed at kept accuracy: `python benchmarks/compression.py DATA [minilm distilbert resnet50]`.

Each model is compressed with the defaults, then scored on labelled examples that `compress` never saw, and timed on
one thread beside onnxruntime's fp32 and its own int8 form of the dense model. accuracy_tasks.py describes the folder
of data. Files that are in `--folder` already are kept, so delete NAME-small.onnx to compress it again.
Needs `pip install ".[models]" pillow`.
"""

import argparse
import json
import logging
import time
from pathlib import Path

from accuracy_tasks import TASKS, Pictures, Task
from harness import machine
from onnxruntime import quantization

import sparsec
from sparsec.cli.terminal import showing_progress
from sparsec.tools.plain import plain
from sparsec.tools.timing import onnxruntime_session, time_interleaved

# The least share of the score on unseen data, and the least speed-up over onnxruntime's int8.
TARGETS = {"minilm": (0.985, 3.2), "distilbert": (0.98, 3.0), "resnet50": (0.97, 1.5)}
STEPS = ("compress", "score", "time")


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, task: Task) -> None:
        self._feeds = iter(task.unlabelled()[::8])

    def get_next(self) -> dict | None:
        return next(self._feeds, None)


def quantise(task: Task, dense: Path, path: Path) -> None:
    """As onnxruntime advises: static for images and dynamic for text, with weights that cannot saturate on x86."""
    logging.disable(logging.WARNING)
    weights = {"weight_type": quantization.QuantType.QInt8, "per_channel": True, "reduce_range": True}
    if isinstance(task, Pictures):
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(dense, path, Calibration(task), activation_type=unsigned, **weights)
    else:
        quantization.quantize_dynamic(dense, path, **weights)


def measure(name: str, arguments: argparse.Namespace) -> None:
    task, folder = TASKS[name](arguments.data), arguments.folder
    dense, int8, small = (folder / f"{name}{suffix}.onnx" for suffix in ("", "-int8", "-small"))
    if not dense.exists():
        task.export(dense)
    if "compress" in arguments.steps and not small.exists():
        data, evaluate, start = task.unlabelled(), task.scorer("choose"), time.process_time()
        with showing_progress():
            page = small.with_suffix(".html")
            result = sparsec.compress(dense, small, data, evaluate, minutes=arguments.minutes, report=page)
        small.with_suffix(".json").write_text(json.dumps(plain(result), indent=1))
        print(f"{name}: {result.sparsity:.0%} zeros in {(time.process_time() - start) / 60:.1f} core-minutes")
    if not int8.exists():
        quantise(task, dense, int8)
    compiled = small.with_suffix(".sparsec")
    if not compiled.exists() or "score" in arguments.steps:
        sparsec.compile(small).save(compiled)
    models = {"fp32": onnxruntime_session(dense, 1), "int8": onnxruntime_session(int8, 1)}
    models["sparsec"] = sparsec.load(compiled, threads=1)
    share, speedup = TARGETS[name]
    if "score" in arguments.steps:
        scorer = task.scorer("report")
        scores = {kind: scorer(lambda feeds, model=model: model.run(None, feeds)) for kind, model in models.items()}
        print(f"{name}, {task.metric}:", ", ".join(f"{kind} {score:.1f}" for kind, score in scores.items()))
        print(f"  keeps {scores['sparsec'] / scores['fp32']:.1%}; the target is {share:.1%}")
    if "time" in arguments.steps:
        timed = task.timed()
        calls = {
            kind: lambda model=model: [model.run(None, feeds) for feeds in timed] for kind, model in models.items()
        }
        times = {kind: x.median / len(timed) for kind, x in time_interleaved(calls, 3, min_rounds=3).items()}
        print(f"{name}, ms for a call:", ", ".join(f"{kind} {1e3 * seconds:.1f}" for kind, seconds in times.items()))
        over_fp32, over_int8 = (times[kind] / times["sparsec"] for kind in ("fp32", "int8"))
        print(f"  {over_fp32:.2f} times fp32, and {over_int8:.2f} times int8; the target is {speedup}")
        print(f"  {dense.stat().st_size / 1e6:.1f} MB became a module of {models['sparsec'].nbytes / 1e6:.1f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(TASKS))
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "models/downloads/compressed")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    print(machine())
    for chosen in given.names or TASKS:
        measure(chosen, given)
