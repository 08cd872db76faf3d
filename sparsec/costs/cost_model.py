"""How long a linear layer takes in each format, on one core: its counts of work, each times a fitted price."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path

Work = Mapping[str, float]  # counts, by kind

PRICES = Path(__file__).with_name("prices.json")  # written by benchmarks/fit_cost_model.py
CACHED_BYTES = 16 << 20  # weights that can be counted on to stay in the last-level cache

_READS = ("byte", "streamed_byte")  # of weights from memory, in one stream or in several
WHEN_CACHED = dict.fromkeys(_READS, "cached_byte") | {"call": "cached_call", "row_input": "cached_row_input"}
_LOADS = ("load", "wide_load", "weight", "index", "l2_line", "l3_line")
_MULTIPLIES = (
    "multiply",
    "stall",
    "short_multiply",
    "bf16",
    "vnni",
    "sdot",
    "smull",
    "portable",
    "carry",
    "interleave",
)


def priced(work: Work, nanoseconds: Mapping[str, float], cached: bool) -> float:
    renamed = WHEN_CACHED if cached else {}
    times = {kind: count * nanoseconds[renamed.get(kind, kind)] for kind, count in work.items()}
    reading = sum(times.pop(kind, 0) for kind in _READS)
    inner_loop = _overlapped(*(sum(times.pop(kind, 0) for kind in kinds) for kinds in (_LOADS, _MULTIPLIES)))
    return 1e-9 * _overlapped(reading, inner_loop + sum(times.values()))


def _overlapped(first: float, second: float) -> float:
    """Two parts of a core work at once, but not perfectly: the longer time decides, and equal ones take 26% more."""
    return float((first**3 + second**3) ** (1 / 3))


@cache
def prices(core: str = "") -> Mapping[str, float]:
    """A kind of core may have some of its own."""
    stored = json.loads(PRICES.read_text())
    return {**stored["nanoseconds"], **stored["cores"].get(core, {}).get("nanoseconds", {})}
