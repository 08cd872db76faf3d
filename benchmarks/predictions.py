"""How close `analyze` and `profile` come to the measured time: `python benchmarks/predictions.py MODEL.onnx ...`.

The targets: `analyze` takes under 10 s, its speed-up is within 15% of the measured one, and the kernel times add up to
within 10% of a call. `python models/make.py bert-base resnet50 --sparsity 0.7 0.9` makes the models.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from harness import machine

import sparsec
from sparsec.cli.flags import parse_shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--input-shapes", action="append", help="as for `sparsec compile`")
    parser.add_argument("--precision", type=int, default=32)
    arguments = parser.parse_args()
    settings = {"input_shapes": parse_shapes(arguments.input_shapes), "precision": arguments.precision}
    print(machine(), end="\n\n")
    print("| model | `analyze`, s | predicted speed-up | measured | error | kernels ÷ call |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for model in arguments.models:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "sparsec.cli", "analyze", model], check=True, capture_output=True)
        seconds = time.perf_counter() - start
        profile = sparsec.profile(model, threads=1, seconds=5, dense=False, verify=False, **settings)
        predicted, measured = profile.analysis.predicted_speedup, profile.real_speedup
        print(
            f"| {model.stem} | {seconds:.1f} | {predicted:.2f} | {measured:.2f} | {predicted / measured - 1:+.0%} "
            f"| {profile.kernel_seconds / profile.seconds:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
