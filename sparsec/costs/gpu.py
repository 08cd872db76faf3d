"""How long a CUDA schedule takes, and which schedules serve a layer whose size varies."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import combinations, groupby
from pathlib import Path
from typing import Any

from sparsec.costs.gpu_work import Problem, count_work, unit_of
from sparsec.formats.cuda import Load
from sparsec.schedules.cuda.layer import Dispatch
from sparsec.schedules.cuda.schedule import Schedule

PRICES = Path(__file__).with_name("gpu_prices.json")  # written by benchmarks/gpu/fit.py

_MOST_SCHEDULES = 3  # for one layer, as each costs compile time
_WORTH_A_SCHEDULE = 0.9


def predict_seconds(schedule: Schedule, load: Load, problem: Problem, prices: Mapping[str, Any]) -> float:
    nanoseconds = prices["nanoseconds"][unit_of(schedule)]
    return 1e-9 * sum(nanoseconds[kind] * count for kind, count in count_work(schedule, load, problem).items())


def best_dispatch(main: Schedule, planned: int, times: dict[Schedule, dict[int, float]]) -> Dispatch:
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
def prices() -> dict[str, Any]:
    return dict(json.loads(PRICES.read_text()))
