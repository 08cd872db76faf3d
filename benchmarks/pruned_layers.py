"""Single pruned layers beside onnxruntime and MKL's sparse product, on one thread, with warm caches.

    python benchmarks/pruned_layers.py FOLDER --plot speed-up.svg --forced

FOLDER holds .smtx files, such as those of the Deep Learning Matrix Collection. MKL and the plot need
`pip install ".[benchmarks]"`. sparsec's time is its layer's kernel, without the change of layout at the model's edges;
the column "whole call" has that too.
"""

import argparse
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import mkl_sparse
import numpy as np
from harness import machine
from smtx import read_smtx
from stacks import stack

import sparsec
from sparsec.tools.timing import onnxruntime_session

FORCED = ("dense", "csr", "sell", "bsr", "ell", "bell", "hyb", "tiles", "bitmask")
ROUNDS = 9


@dataclass(frozen=True)
class Layer:
    path: Path
    zeros: float
    format: str
    seconds: dict[str, float]

    def speed_up(self, engine: str, over: str = "onnxruntime") -> float:
        return self.seconds[over] / self.seconds[engine]

    @property
    def group(self) -> str:
        """The pruning method and the whole model's sparsity, where the path has them as the collection does."""
        named = re.search(r"([a-z0-9_]+)[-/](0\.\d+)[-/]", self.path.as_posix())
        return f"{named[1]}, {float(named[2]):.0%}" if named else f"{self.zeros:.0%}"


def measure(path: Path, columns: int, forced: Sequence[str]) -> Layer:
    weight = read_smtx(path)
    model = stack([weight.toarray()], columns, epilogue=False)
    feed = {"x": np.random.default_rng(0).standard_normal((columns, weight.shape[1]), np.float32)}
    session = onnxruntime_session(model, 1)
    modules = {name: sparsec.compile(model, format=name, threads=1, verify=False) for name in ("auto", *forced)}
    clocks = {name: partial(kernel_seconds, module, feed) for name, module in modules.items()}
    calls = {"onnxruntime": partial(session.run, None, feed), "whole call": partial(modules["auto"].run, None, feed)}
    (right,) = calls["onnxruntime"]()
    answers = [module.run(None, feed)[0] for module in modules.values()]
    if mkl_sparse.library():
        calls["MKL"] = mkl_sparse.product(weight, feed["x"].T)
        answers.append(calls["MKL"]().T)
    for answer in answers:
        np.testing.assert_allclose(answer, right, atol=1e-4 * np.abs(right).max())
    seconds = take_turns(clocks | {name: partial(call_seconds, call) for name, call in calls.items()})
    return Layer(path, 1 - weight.nnz / np.prod(weight.shape), modules["auto"].layers[0].format, seconds)


def kernel_seconds(module: sparsec.Module, feed: dict[str, np.ndarray]) -> float:
    return sum(kernel.end - kernel.start for kernel in module.time_kernels(feed) if kernel.layers)


def call_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def take_turns(clocks: dict[str, Callable[[], float]]) -> dict[str, float]:
    """Each turn's first run only warms the caches."""
    rounds = [[[clock(), clock()][1] for clock in clocks.values()] for _ in range(ROUNDS)]
    return dict(zip(clocks, np.median(rounds, axis=0).tolist(), strict=True))


def summarise(layers: Sequence[Layer], forced: Sequence[str]) -> None:
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.group].append(layer)
    ratios = {"over onnxruntime": ("auto", "onnxruntime"), "whole call": ("whole call", "onnxruntime")}
    ratios |= {"over MKL": ("auto", "MKL")} if "MKL" in layers[0].seconds else {}
    ratios |= {name: (name, "onnxruntime") for name in forced}
    print(f"\n| group | layers | {' | '.join(ratios)} |\n| --- |{' ---: |' * (1 + len(ratios))}")
    for name, members in (*sorted(groups.items()), ("all", layers)):
        means = (geometric_mean(layer.speed_up(*pair) for layer in members) for pair in ratios.values())
        print(f"| {name} | {len(members)} | {' | '.join(f'{mean:.2f}' for mean in means)} |")
    print(f"\nauto chose {dict(Counter(layer.format for layer in layers).most_common())}")
    if forced:
        winners = [min(forced, key=layer.seconds.__getitem__) for layer in layers]
        losses = np.array([layer.speed_up(winner, "auto") for layer, winner in zip(layers, winners, strict=True)])
        print(f"the best forced format was {dict(Counter(winners).most_common())}")
        print(f"auto is within 5% of it on {sum(losses <= 1.05)} layers, and within 10% on {sum(losses <= 1.1)}")


def plot(layers: Sequence[Layer], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    shown = [layer for layer in layers if layer.zeros < 1]
    for engine, label, marker in (("auto", "sparsec", "o"), ("MKL", "MKL sparse", "x")):
        if engine in layers[0].seconds:
            points = [(100 * (1 - layer.zeros), layer.speed_up(engine)) for layer in shown]
            axes.scatter(*zip(*points, strict=True), label=label, marker=marker, s=22)
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", yscale="log", xlabel="zeros", ylabel="speed-up over onnxruntime")
    left, right = axes.get_xlim()
    kept = [part for part in (100, 50, 30, 20, 10, 5, 2, 1, 0.5, 0.1) if left <= part <= right]
    axes.set_xticks(kept, [f"{100 - part:g}%" for part in kept])
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.minorticks_off()
    axes.set_yticks([ratio for ratio in (1, 2, 5, 10, 20, 50, 100) if ratio <= axes.get_ylim()[1]])
    axes.invert_xaxis()
    axes.legend(frameon=False)
    axes.set_title(machine(), fontsize=8)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--columns", type=int, default=128, help="tokens that each layer is applied to")
    parser.add_argument("--forced", action="store_true", help="also time every format, to judge the choice")
    parser.add_argument("--plot", type=Path, help="write speed-up against sparsity to this .svg or .png")
    arguments = parser.parse_args()
    if not (paths := sorted(arguments.folder.rglob("*.smtx"))):
        parser.error(f"there is no .smtx file in {arguments.folder}")
    forced, layers = FORCED if arguments.forced else (), []
    print(machine(), end="\n\n")
    for path in paths:
        layers.append(layer := measure(path, arguments.columns, forced))
        times = ", ".join(f"{name} {1e6 * seconds:.0f}" for name, seconds in layer.seconds.items())
        print(f"{path.stem}: {layer.zeros:.1%} zeros, {layer.format}; µs: {times}", flush=True)
    summarise(layers, forced)
    if arguments.plot:
        plot(layers, arguments.plot)


if __name__ == "__main__":
    main()
