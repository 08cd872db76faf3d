"""How long a linear layer takes in each format, on one core: its counts of work, each times a fitted price."""

import json
from functools import cache
from pathlib import Path

from sparsec.formats import Format
from sparsec.hardware import Cpu
from sparsec.sparsity.pattern import Pattern
from sparsec.tuning.work import count_work

PRICES = Path(__file__).with_name("prices.json")  # written by benchmarks/fit_cost_model.py


def predict_seconds(
    format: Format, pattern: Pattern, tokens: int, cpu: Cpu, value_bytes: int = 4, input_density: float = 1.0
) -> float:
    work = count_work(format, pattern, max(tokens, 1), cpu, value_bytes, input_density)
    return 1e-9 * sum(_nanoseconds()[kind] * count for kind, count in work.items())


@cache
def _nanoseconds() -> dict[str, float]:
    return dict(json.loads(PRICES.read_text())["nanoseconds"])
