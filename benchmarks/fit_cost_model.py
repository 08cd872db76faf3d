"""Time every format of a linear layer on made-up patterns, and fit the cost model's prices to the times.

    python benchmarks/fit_cost_model.py times.json --write

Times that the file already holds are not measured again. A price that no measurement depends on, such as that of a
64-byte load on a machine without AVX-512, stays as it is.
"""

import argparse
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from harness import machine
from scipy.optimize import least_squares

from sparsec.costs import cost_model
from sparsec.epilogues import Bias
from sparsec.formats import Format
from sparsec.hardware import host_cpu
from sparsec.offers import Offer
from sparsec.ops import Linear
from sparsec.options import Options
from sparsec.passes.select.site import Site
from sparsec.plan import Origin
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import find_pattern
from sparsec.targets import target_for
from sparsec.tuner.machines import Stopwatch, ThisMachine
from sparsec.tuner.trial import Task, build_trial

CPU, OPTIONS = host_cpu(), Options(threads=1)
TARGET = target_for(OPTIONS, CPU)
METHODS = {format: method for method in TARGET.methods for format in method.formats(1)}
HOPELESS = 2.2  # times the best prediction; such formats are not measured
MOST_FORMATS = 9
ROUNDS = 9
# Two multiplications a cycle, and half a mispredicted branch. Less may fit here, and mislead at other vector widths.
FLOORS = {"multiply": 0.15, "surprise": 2.5}


@dataclass
class Case:
    shape: tuple[int, int]
    zeros: float
    structure: str
    tokens: int
    cached: bool = True
    input_density: float = 1.0

    @cached_property
    def layer(self) -> Linear:
        rng = np.random.default_rng(zlib.crc32(repr(self).encode()))
        weight = Matrix(rng.uniform(0.5, 1, self.shape).astype(np.float32) * self._mask(rng))
        origin, bias = Origin("layer", "MatMul", self.shape, self.zeros, 0), Bias(np.ones(self.shape[0], np.float32))
        return Linear(origin=origin, weight=weight, pattern=find_pattern(weight), epilogue=(bias,))

    def _mask(self, rng: np.random.Generator) -> np.ndarray:
        (rows, columns), density = self.shape, 1 - self.zeros
        if self.structure == "groups":
            return (rng.random((rows, columns // 4, 4)).argsort() < round(4 * density)).reshape(self.shape)
        if self.structure == "uneven":
            return rng.random(self.shape) < density * rng.gamma(2, 0.5, (rows, 1)) * rng.gamma(4, 0.25, columns)
        if self.structure == "neurons":
            return np.broadcast_to(rng.random((rows, 1)) < density, self.shape)
        tall, wide = map(int, self.structure.split("x"))
        return np.kron(rng.random((rows // tall, columns // wide)) < density, np.ones((tall, wide), bool))

    def work(self, format: Format) -> dict[str, float]:
        site = Site(self.layer, OPTIONS, TARGET.prices, self.tokens)
        return dict(METHODS[format].work(site, format, self.tokens, self.input_density))

    def formats(self) -> list[Format]:
        usual = [f for f, method in METHODS.items() if method.layout == "panels" or self.tokens < 48 or f.is_dense]
        return [format for format in usual if not format.refusal(self.layer.pattern)]


def cases() -> Iterator[Case]:
    for number, zeros in enumerate((0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.995)):
        for shape in ((1536, 384), (384, 2304), (128, 128))[: 2 + number % 2]:
            yield Case(shape, zeros, "uneven" if zeros > 0.6 and shape[0] < 1000 else "1x1", 128)
        yield Case((1024, 1024), zeros, "1x1", (8, 16, 32)[number % 3], cached=False)
        yield Case((1024, 1024), zeros, "1x1", (2, 4, 3)[number % 3], cached=bool(number % 2))
        yield Case((1024, 768), zeros, "1x1", 1)
        yield Case((2048, 2048), zeros, "1x1", 1, cached=False)
        yield Case((768, 3072), zeros, "1x1", 1, cached=False, input_density=(0.1, 0.5)[number % 2])
    for structure in ("4x4", "4x1", "2x2", "1x4", "16x1"):
        for zeros in (0.6, 0.9):
            yield Case((768, 1536), zeros, structure, 128)
        yield Case((2048, 2048), 0.85, structure, 1, cached=False)
    for structure, zeros in (("groups", 0.5), ("groups", 0.75), ("neurons", 0.5)):
        yield Case((1024, 768), zeros, structure, 128)
    for shape in ((1536, 768), (768, 1536)):
        yield from (Case(shape, 0, "1x1", tokens, cached=False) for tokens in (24, 64, 128))
        yield from (Case(shape, zeros, "1x1", 1, cached=False) for zeros in (0.75, 0.92))


def measure(case: Case) -> dict[str, float]:
    predicted = {format: cost_model.priced(case.work(format), TARGET.prices, case.cached) for format in case.formats()}
    ranked = sorted(predicted, key=predicted.__getitem__)
    hopeful = [format for format in ranked if predicted[format] < HOPELESS * predicted[ranked[0]]]
    outputs, inputs = case.shape
    task, here = Task(case.layer, [(case.tokens, inputs)], (case.tokens, outputs), case.input_density), ThisMachine()
    chosen = (hopeful if len(hopeful) > 2 else ranked[:3])[:MOST_FORMATS]
    chosen += [format for format in hopeful[MOST_FORMATS:] if format.name == "dense"]
    trials = {
        repr(format): here.load(build_trial(task, Offer(METHODS[format], format), OPTIONS, TARGET), task.inputs())
        for format in chosen
    }
    return take_turns(trials, 2 * CPU.l2_bytes if case.cached else 6 * cost_model.CACHED_BYTES)


def take_turns(trials: dict[str, Stopwatch], evicted: int) -> dict[str, float]:
    rounds = [[watch(2, evicted)[1] for watch in trials.values()] for _ in range(ROUNDS)]
    return dict(zip(trials, np.quantile(rounds, 0.25, axis=0).tolist(), strict=True))


def quieter(old: dict[str, float], new: dict[str, float]) -> dict[str, float]:
    """Times of different runs are not mixed: a shared machine can be half as fast for minutes."""
    ratios = [new[format] / old[format] for format in new if format in old]
    return old if ratios and np.median(ratios) > 1 else new


def fit(times: dict[str, dict[str, float]]) -> dict[str, float]:
    """Least squares on the logarithms. An error that a case's formats share counts less, as it changes no choice."""
    groups = [
        (
            case.cached,
            [(case.work(f), times[repr(case)][repr(f)]) for f in case.formats() if repr(f) in times[repr(case)]],
        )
        for case in cases()
    ]
    old = TARGET.prices
    kinds = sorted(
        {
            *(kind for kind in old if kind.startswith("cached")),
            *(kind for _, group in groups for work, _ in group for kind in work if work[kind]),
        }
    )

    def prices_of(logarithms: np.ndarray) -> dict[str, float]:
        return {**old, **dict(zip(kinds, np.exp(logarithms).tolist(), strict=True))}

    def errors(logarithms: np.ndarray) -> list[np.ndarray]:
        prices = prices_of(logarithms)
        return [np.log([cost_model.priced(w, prices, cached) / s for w, s in group]) for cached, group in groups]

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        return np.concatenate([error - 0.7 * error.mean() for error in errors(logarithms)])

    floors = np.array([FLOORS.get(kind, 1e-4) for kind in kinds])
    start = np.log(np.maximum([old[kind] for kind in kinds], floors + 0.01))
    best = least_squares(residuals, start, bounds=(np.log(floors), np.inf), loss="soft_l1", f_scale=0.1).x
    losses = []
    for (_, group), error in zip(groups, errors(best), strict=True):
        seconds = np.array([measured for _, measured in group])
        losses.append(seconds[np.argmin(seconds * np.exp(error))] / seconds.min())
    every = np.abs(np.concatenate(errors(best)))
    print(f"{len(every)} times in {len(groups)} cases; the median error is {np.expm1(np.median(every)):.0%}")
    print(f"the predicted winner is within 5% of the best in {np.mean(np.array(losses) <= 1.05):.0%} of the cases")
    return {kind: float(f"{price:.3g}") for kind, price in sorted(prices_of(best).items())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("times", type=Path, help="a JSON file that keeps the measurements")
    parser.add_argument("--write", action="store_true", help="replace the prices that sparsec uses")
    parser.add_argument("--again", action="store_true", help="measure anew, and keep each case's quieter run")
    arguments = parser.parse_args()
    times = json.loads(arguments.times.read_text()) if arguments.times.exists() else {}
    for case in cases():
        if repr(case) not in times or arguments.again:
            times[repr(case)] = quieter(times.get(repr(case), {}), measure(case))
            arguments.times.write_text(json.dumps(times, indent=1))
    text = json.dumps({"fitted on": machine(), "nanoseconds": fit(times)}, indent=1) + "\n"
    print(text)
    if arguments.write:
        cost_model.PRICES.write_text(text)


if __name__ == "__main__":
    main()
