"""Count what a product on token panels does. Counts are in vectors and cache lines, so they follow the CPU."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from sparsec.costs.cost_model import Work
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.encoding import Encoding
from sparsec.schedules.cpu.panels import LINE, PANEL
from sparsec.schedules.cpu.products.tile import most_vectors
from sparsec.sparsity.pattern import Pattern

MANY_TOKENS = 48  # from here on, token panels serve the neighbouring layers too, so no layer pays for its own

_USABLE = 0.85  # of a cache, for the inputs
_FEATURE_BYTES = 4 * PANEL
_ADDED = ("multiplies", "loads", "indices", "passes", "loops", "carries")


@dataclass(frozen=True)
class Walk:
    """A panel product's way through its storage, for one vector of tokens."""

    multiplies: float
    loads: float  # of the input
    indices: float
    passes: float  # of an output row through the registers
    loops: float
    rows: int  # in registers together
    sharing: int  # of those, how many can use one load
    reach: int  # inputs that are in use together
    surprises: float = 0.0  # loops whose length the processor cannot guess
    bundle: int = 1  # slices that a narrow panel takes together
    picks: int = 1  # lines of the input that are interleaved into a word
    carries: float = 0.0  # of a run's sums from 16 bits to 32

    def __add__(self, other: "Walk") -> "Walk":
        """With a second, lesser product."""
        return replace(self, **{name: getattr(self, name) + getattr(other, name) for name in _ADDED})


def panel_work(
    walk: Callable[[int], Walk], pattern: Pattern, size: int, tokens: int, cpu: Cpu, encoding: Encoding, unit: int
) -> Work:
    """`walk` is given a panel's width in vectors, `size` is the weight's in bytes, and a width is whole `unit`s."""
    full, rest = divmod(tokens, PANEL)
    work: Counter[str] = Counter({"call": 1, "byte": size, "panel_byte": size * math.ceil(tokens / PANEL)})
    if tokens < MANY_TOKENS:
        work["transposed_line"] = pattern.rows * math.ceil(tokens / LINE)
    for count, width in ((full, PANEL), (bool(rest), math.ceil(rest / unit) * unit)):
        if count:
            one = _one_panel(walk(width // encoding.tokens(cpu)), pattern, width, cpu, encoding)
            work.update({kind: count * each for kind, each in one.items()})
    return work


def _one_panel(walk: Walk, pattern: Pattern, width: int, cpu: Cpu, encoding: Encoding) -> Work:
    vectors, lines = width // encoding.tokens(cpu), math.ceil(width / LINE)
    narrowing = encoding.stride / PANEL
    groups = math.ceil(vectors / most_vectors(cpu, walk.rows, walk.sharing, encoding.spare, walk.picks))
    live = 1 - pattern.empty_columns / max(pattern.columns, 1)
    reach = max(min(walk.reach, pattern.columns) * live, 1) * _FEATURE_BYTES * narrowing
    beyond_l1, beyond_l2 = (max(1 - size / reach, 0) for size in (cpu.l1_bytes * _USABLE, cpu.l2_bytes * _USABLE))
    fetched = groups * math.ceil(math.ceil(vectors / groups) * cpu.lanes / LINE)  # a group may end within a line
    read = math.ceil(vectors * cpu.lanes / LINE)
    first_loads = min(pattern.columns / encoding.word.inputs * bands_of(pattern, cpu), walk.loads)
    work = {
        encoding.instruction: walk.multiplies * vectors,
        "stall": walk.multiplies * vectors * max(encoding.chains * groups / (walk.rows * walk.bundle * vectors) - 1, 0),
        "wide_load" if cpu.lanes == 16 else "load": walk.loads * vectors,
        "weight": walk.multiplies * groups,
        "index": walk.indices * groups,
        "output_pass": walk.passes * lines,
        "loop": walk.loops * groups,
        "surprise": walk.surprises * groups,
        "l2_line": (walk.loads - first_loads) * fetched * beyond_l1,
        "l3_line": walk.loads * read * beyond_l2,
        "input_line": first_loads * read,
        "output_line": pattern.rows * lines,
    }
    if not encoding.converts:
        return work
    return work | {
        "carry": walk.carries * vectors,
        "interleave": walk.multiplies * vectors * math.log2(walk.picks),
        "widen": walk.passes * (not encoding.in_place) * width / cpu.lanes,
        "scale" if encoding.scales_tiles else "convert": pattern.columns * width / cpu.lanes,
    }


def bands_of(pattern: Pattern, cpu: Cpu) -> int:
    """A band's outputs take a quarter of the L2 cache."""
    return math.ceil(pattern.rows * 4 * _FEATURE_BYTES / cpu.l2_bytes)
