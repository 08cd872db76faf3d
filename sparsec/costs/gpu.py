"""A layer's offers on a GPU: for each format, the schedules that are predicted to be fastest, and their time."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, groupby
from pathlib import Path
from typing import Any, ClassVar, cast

from sparsec.costs.gpu_work import Problem, count_work, unit_of
from sparsec.formats import Format
from sparsec.formats.cuda import GpuFormat, Load, gpu_formats
from sparsec.hardware import Gpu
from sparsec.offers import Offer
from sparsec.ops import Convolution, Layer
from sparsec.options import Options
from sparsec.schedules.cuda.layer import Dispatch, schedules_for
from sparsec.schedules.cuda.schedule import Schedule

PRICES = Path(__file__).with_name("gpu_prices.json")  # written by benchmarks/gpu/fit.py

_SCALES = (1 / 128, 1 / 32, 1 / 8, 1 / 2, 1, 4, 16, 64)  # of the planned size, which a dynamic one may take
_MOST_SCHEDULES = 3  # for one layer, as each costs compile time
_WORTH_A_SCHEDULE = 0.9


@dataclass(frozen=True)
class Recipe:
    """Stands in a layer's `format` on a GPU: how the weight is stored, and which schedule serves how many tokens."""

    layout: ClassVar[str] = "cuda"
    dispatch: Dispatch

    @property
    def stored(self) -> GpuFormat:
        return self.dispatch[0][0].format

    @property
    def name(self) -> str:
        return self.stored.name


def predict_seconds(schedule: Schedule, load: Load, problem: Problem) -> float:
    prices = _prices()["nanoseconds"][unit_of(schedule)]
    return 1e-9 * sum(prices[kind] * count for kind, count in count_work(schedule, load, problem).items())


def gpu_offers(layer: Layer, tokens: int, dynamic: bool, options: Options, gpu: Gpu) -> Iterator[Offer]:
    """One offer for each schedule at the planned size. With a dynamic size, others join it for the other sizes."""
    # A layer with fp16 weights rounds its input too, which only the file's own type or the user may decide.
    half = layer.stored == "float16" and (layer.origin.dtype == "float16" or options.weights == "fp16")
    groups = layer.groups if isinstance(layer, Convolution) else None
    sizes = sorted({max(round(tokens * scale), 1) for scale in (_SCALES if dynamic else (1,))})
    problems = {size: Problem(*layer.weight.shape, size, groups is not None) for size in sizes}
    planned = max(tokens, 1)
    caveat = "" if _prices()["device"] or options.tune else ", by prices that were not measured on a GPU"
    for stored in gpu_formats(half):
        schedules = schedules_for(stored, gpu.has_wgmma, groups)
        if refusal := stored.refusal(layer.weight) if schedules else "it has no kernel for this convolution":
            yield Offer(cast(Format, Recipe(((schedules_for(stored)[0], 0),))), refusal=refusal)
            continue
        load = stored.load(layer.weight)
        times = {each: {n: predict_seconds(each, load, problems[n]) for n in sizes} for each in schedules}
        for schedule in schedules:
            recipe = Recipe(_dispatch(schedule, planned, times))
            remark = f"{schedule.label}, tile {schedule.tile}{caveat}"
            yield Offer(cast(Format, recipe), times[schedule][planned], load.bytes, remark=remark)


def _dispatch(main: Schedule, planned: int, times: dict[Schedule, dict[int, float]]) -> Dispatch:
    sizes = list(times[main])

    def winners(team: Sequence[Schedule]) -> list[Schedule]:
        return [main if size == planned else min(team, key=lambda each: times[each][size]) for size in sizes]

    def loss(team: Sequence[Schedule]) -> float:
        ratios = (times[each][size] / times[main][size] for each, size in zip(winners(team), sizes, strict=True))
        return sum(ratios) / _WORTH_A_SCHEDULE ** len(team)

    others = [schedule for schedule in times if schedule != main]
    team = min(((main, *rest) for count in range(_MOST_SCHEDULES) for rest in combinations(others, count)), key=loss)
    runs = groupby(zip(winners(team), sizes, strict=True), key=lambda pair: pair[0])
    # A schedule serves up to half way to the next size that was tried.
    limits = [(schedule, 2 * max(size for _, size in run) - 1) for schedule, run in runs]
    return (*limits[:-1], (limits[-1][0], 0))


@cache
def _prices() -> dict[str, Any]:
    return dict(json.loads(PRICES.read_text()))
