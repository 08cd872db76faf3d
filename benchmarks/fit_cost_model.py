"""Time every format of a linear layer on made-up patterns, and fit the cost model's prices to the times.

    python benchmarks/fit_cost_model.py times.json --write

Times that the file already holds are not measured again. A price that no measurement depends on, such as that of a
64-byte load on a machine without AVX-512, stays as it is. A core that `hardware.core_of` names gets prices of its own.
"""

import argparse
import json
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from harness import machine
from scipy.optimize import least_squares

from sparsec.costs import cost_model
from sparsec.costs.panels import MANY_TOKENS
from sparsec.epilogues import Bias, Scale
from sparsec.hardware import host_cpu
from sparsec.methods.cpu.base import CountedMethod
from sparsec.offers import Offer
from sparsec.ops import Linear
from sparsec.ops.quantised import FakeQuantise, IntegerLinear, Quantisation
from sparsec.options import Options
from sparsec.passes.select.site import Site
from sparsec.plan import Origin
from sparsec.runtime.module import Module
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import find_pattern
from sparsec.targets import target_for
from sparsec.tuner.trial import Task, build_trial

CPU, OPTIONS = host_cpu(precision=8), Options(threads=1)
TARGET = target_for(OPTIONS, CPU)
HOPELESS = 2.2  # times the best prediction; such formats are not measured
MOST_FORMATS = 9
ROUNDS = 15
TRANSPOSING = ("to_panels", "from_panels")
# Two multiplications a cycle, and half a mispredicted branch. Less may fit here, and mislead at other vector widths.
FLOORS = {"multiply": 0.15, "surprise": 2.5, "interleave": 0.02}


@dataclass
class Case:
    shape: tuple[int, int]
    zeros: float
    structure: str
    tokens: int
    cached: bool = True
    input_density: float = 1.0
    precision: int = 32
    levels: int = 0  # the largest, if it is a layer of a quantised file

    @cached_property
    def layer(self) -> Linear:
        rng = np.random.default_rng(zlib.crc32(repr(self).encode()))
        values, ones = rng.normal(0, 0.3, self.shape).clip(-1, 1) * self._mask(rng), np.ones(self.shape[0], np.float32)
        weight = Matrix(np.ceil(abs(values) * self.levels) * np.sign(values) if self.levels else values)
        common = {
            "origin": Origin("layer", "MatMul", self.shape, self.zeros, 0),
            "weight": weight,
            "pattern": find_pattern(weight),
        }
        if not self.levels:
            return Linear(**common, epilogue=(Bias(ones),))
        rounding = FakeQuantise(Quantisation(0.01, 100))
        return IntegerLinear(**common, epilogue=(Scale(ones, ones),), stored="int8", rounding=rounding)

    @cached_property
    def site(self) -> Site:
        return Site(
            self.layer, Options(threads=1, precision=self.precision), TARGET.prices, self.tokens, cached=self.cached
        )

    @cached_property
    def offers(self) -> dict[str, Offer]:
        """In its own precision, by the repr of the format, the cheapest first."""
        bits = 8 if self.levels else self.precision
        methods = [m for m in TARGET.methods if isinstance(m, CountedMethod) and m.takes(self.site) and m.bits == bits]
        offers = [offer for method in methods for offer in method.offers(self.site) if not offer.refusal]
        usual = [offer for offer in offers if not offer.reserve or offer.method.layout == "panels"]
        return {repr(offer.format): offer for offer in sorted(usual, key=lambda offer: offer.seconds)}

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

    def work(self, offer: Offer) -> dict[str, float]:
        return dict(offer.method.work(self.site, offer.format, self.tokens, self.input_density))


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
    for numbers in ({"precision": 16}, {"precision": 8}, {"levels": 64}, {"levels": 127}):
        for number, zeros in enumerate((0, 0.6, 0.8, 0.9, 0.96)):
            yield Case(((1536, 384), (384, 1536))[number % 2], zeros, "1x1", 128, **numbers)
        yield Case((768, 768), 0.85, "uneven", 64, cached=False, **numbers)
        yield Case((1536, 384), 0.7, "1x4", 128, **numbers)


def measure(case: Case) -> dict[str, float]:
    ranked = list(case.offers.values())
    hopeful = [offer for offer in ranked if offer.seconds < HOPELESS * ranked[0].seconds]
    chosen = (hopeful if len(hopeful) > 2 else ranked[:3])[:MOST_FORMATS]
    chosen += [offer for offer in hopeful[MOST_FORMATS:] if offer.is_dense]
    outputs, inputs = case.shape
    task = Task(case.layer, [(case.tokens, inputs)], (case.tokens, outputs), case.input_density)
    trials, feed = {repr(offer.format): build_trial(task, offer, OPTIONS, TARGET) for offer in chosen}, task.inputs()
    evicting = np.zeros(2 * CPU.l2_bytes if case.cached else 3 * cost_model.CACHED_BYTES, np.uint8)

    def seconds(trial: Module) -> float:
        """In a model, a layer with many tokens shares its neighbours' layout."""
        trial.run(None, feed)
        np.add(evicting, 1, out=evicting)
        calls = trial.time_kernels(feed)
        return sum(c.end - c.start for c in calls if case.tokens < MANY_TOKENS or not c.symbol.startswith(TRANSPOSING))

    rounds = [[seconds(trial) for trial in trials.values()] for _ in range(ROUNDS)]
    return dict(zip(trials, np.quantile(rounds, 0.15, axis=0).tolist(), strict=True))


def quieter(old: dict[str, float], new: dict[str, float]) -> dict[str, float]:
    """Times of different runs are not mixed: a shared machine can be half as fast for minutes."""
    ratios = [new[format] / old[format] for format in new if format in old]
    return old if ratios and np.median(ratios) > 1 else new


def fit(times: dict[str, dict[str, float]], kept: Collection[str]) -> dict[str, float]:
    """Least squares on the logarithms. An error that a case's formats share counts less, as it changes no choice."""
    measured = [(case, times[repr(case)]) for case in cases() if repr(case) in times]
    groups = [
        (case.cached, [(case.work(offer), own[name]) for name, offer in case.offers.items() if name in own])
        for case, own in measured
    ]
    old = TARGET.prices
    counted = ((cached, kind) for cached, group in groups for work, _ in group for kind in work if work[kind])
    kinds = sorted({cost_model.WHEN_CACHED.get(kind, kind) if cached else kind for cached, kind in counted} - {*kept})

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
    return {kind: float(f"{price:.3g}") for kind, price in zip(kinds, np.exp(best), strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("times", type=Path, help="a JSON file that keeps the measurements")
    parser.add_argument("--write", action="store_true", help="replace the prices that sparsec uses")
    parser.add_argument("--again", action="store_true", help="measure anew, and keep each case's quieter run")
    parser.add_argument("--many-tokens", action="store_true", help="leave out the layers that wait for memory")
    arguments = parser.parse_args()
    times = json.loads(arguments.times.read_text()) if arguments.times.exists() else {}
    for case in cases():
        wanted = (case.tokens >= MANY_TOKENS and case.cached) or not arguments.many_tokens
        if wanted and (repr(case) not in times or arguments.again):
            times[repr(case)] = quieter(times.get(repr(case), {}), measure(case))
            arguments.times.write_text(json.dumps(times, indent=1))
    stored, fitted = (
        json.loads(cost_model.PRICES.read_text()),
        fit(times, cost_model.WHEN_CACHED.values() if arguments.many_tokens else ()),
    )
    print(json.dumps(fitted, indent=1))
    own = stored["cores"].setdefault(CPU.core, {"nanoseconds": {}}) if CPU.core else stored
    own |= {"fitted on": machine(), "nanoseconds": dict(sorted((own["nanoseconds"] | fitted).items()))}
    if arguments.write:
        cost_model.PRICES.write_text(json.dumps(stored, indent=1) + "\n")


if __name__ == "__main__":
    main()
