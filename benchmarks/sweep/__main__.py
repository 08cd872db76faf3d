"""Time many architectures and single operators beside onnxruntime, dense and at 90% zeros, and list the slow ones.

Run it as `python -m benchmarks.sweep FOLDER`. Building needs `pip install ".[hf]"`, and 10 GB in the folder.
"""

import argparse
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import sparsec
from benchmarks.harness import machine
from sparsec.tools.timing import onnxruntime_session, time_interleaved

TARGETS = {"dense": 0.9, "pruned": 1.5}


def measure(folder: Path, seconds: float) -> tuple[float, dict[str, float]]:
    """onnxruntime's seconds, which zeros do not change, and the speed-up of each module."""
    feeds = dict(np.load(folder / "inputs.npz"))
    runners = {kind: sparsec.load(path, 1) for kind in TARGETS if (path := folder / f"{kind}.sparsec").exists()}
    runners["onnxruntime"] = onnxruntime_session(folder / "dense.onnx", 1)
    timings = time_interleaved({kind: partial(runner.run, None, feeds) for kind, runner in runners.items()}, seconds, 3)
    theirs = timings.pop("onnxruntime").median
    return theirs, {kind: theirs / timing.median for kind, timing in timings.items()}


def report(folders: list[Path], seconds: float) -> None:
    print(machine(), "\n\n| case | onnxruntime, ms | speed-up, dense | at 90% zeros |\n| --- | ---: | ---: | ---: |")
    results, failures = {}, {}
    for folder in folders:
        if (folder / "failure.txt").exists():
            failures[folder.name] = (folder / "failure.txt").read_text()
            continue
        theirs, results[folder.name] = measure(folder, seconds)
        cells = [f"{results[folder.name][kind]:.2f}" if kind in results[folder.name] else "" for kind in TARGETS]
        print(f"| {folder.name} | {1e3 * theirs:.3g} | {' | '.join(cells)} |", flush=True)
    for kind, target in TARGETS.items():
        if ratios := {name: found[kind] for name, found in results.items() if kind in found}:
            slow = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items() if ratio < target)
            print(f"\n{kind}: median {median(ratios.values()):.2f} of {len(ratios)}; under {target}: {slow or 'none'}")
    for name, failure in failures.items():
        print(f"\n{name} failed: {failure}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="architectures are '[A-Z]*'")
    parser.add_argument("--step", choices=["build", "time"], help="the default is both")
    parser.add_argument("--seconds", type=float, default=1.0, help="to time each case for")
    arguments = parser.parse_args()

    def chosen(name: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in arguments.only)

    if arguments.step != "time":
        from .build import CASES, build

        for name in filter(chosen, CASES):
            build(name, arguments.folder / name)
    if arguments.step != "build":
        report([folder for folder in sorted(arguments.folder.iterdir()) if chosen(folder.name)], arguments.seconds)


if __name__ == "__main__":
    main()
