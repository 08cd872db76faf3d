"""Count what a format's kernel does for one layer. Counts are in vectors and cache lines, so they follow the CPU."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sparsec.formats import Format
from sparsec.formats.csr import Csr
from sparsec.formats.dense import Dense
from sparsec.formats.ell import Ell
from sparsec.formats.few_tokens.base import RowFormat, padded_rows
from sparsec.formats.few_tokens.columns import BitmaskColumns, Csc
from sparsec.formats.few_tokens.gathered import Gathered, Switched
from sparsec.formats.hyb import Hyb
from sparsec.formats.interleaved import Interleaved
from sparsec.formats.lookup import DenseLookup, Lookup
from sparsec.formats.n_of_m import NOfM
from sparsec.formats.register_tiles import RegisterTiles
from sparsec.formats.sliced import Sliced
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.few_tokens.layer import TOKEN_BLOCK
from sparsec.schedules.cpu.few_tokens.paths import MOST_LISTED_TOKENS, NARROW, SWITCH_DENSITY, WIDE
from sparsec.schedules.cpu.panels import LINE, PANEL, granule
from sparsec.schedules.cpu.products.interleaved import rows_together
from sparsec.schedules.cpu.products.sliced import CHAINS, bundle_of
from sparsec.schedules.cpu.products.tile import most_vectors
from sparsec.sparsity.pattern import Pattern

Work = Mapping[str, float]

_DECODING = 1.2  # an N:M position takes a shift and a mask more than a plain index
_USABLE = 0.85  # of a cache, for the inputs
_FEATURE_BYTES = 4 * PANEL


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


def stored_bytes(format: Format, pattern: Pattern, value_bytes: int) -> int:
    return round(format.bytes(pattern) - (4 - value_bytes) * format.values(pattern))


def count_work(
    format: Format, pattern: Pattern, tokens: int, cpu: Cpu, value_bytes: int = 4, input_density: float = 1.0
) -> Work:
    if isinstance(format, RowFormat):
        return _row_work(format, pattern, tokens, cpu, value_bytes, input_density)
    if isinstance(format, Lookup):
        return _lookup_work(format, pattern, tokens, cpu, value_bytes, input_density)
    size = stored_bytes(format, pattern, value_bytes)
    if isinstance(format, Interleaved) and tokens == 1:
        return _lone_token_work(format, pattern, size, cpu)
    full, rest = divmod(tokens, PANEL)
    work: Counter[str] = Counter({"call": 1, "byte": size, "panel_byte": size * math.ceil(tokens / PANEL)})
    for count, width in ((full, PANEL), (bool(rest), math.ceil(rest / granule(cpu)) * granule(cpu))):
        if count:
            work.update({kind: count * each for kind, each in _panel_work(format, pattern, width, cpu).items()})
    return work


def _panel_work(format: Format, pattern: Pattern, width: int, cpu: Cpu) -> Work:
    vectors, lines = width // cpu.lanes, math.ceil(width / LINE)
    walk = _walk(format, pattern)
    if isinstance(format, Interleaved):
        together = rows_together(format, vectors)
        walk = replace(walk, rows=together, loops=walk.passes / together)
    rows = walk.rows * (bundle_of(format, vectors) if isinstance(format, Sliced) else 1)
    groups = math.ceil(vectors / most_vectors(cpu, walk.rows, walk.sharing))
    live = 1 - pattern.empty_columns / max(pattern.columns, 1)
    reach = max(min(walk.reach, pattern.columns) * live, 1) * _FEATURE_BYTES
    beyond_l1, beyond_l2 = (max(1 - size / reach, 0) for size in (cpu.l1_bytes * _USABLE, cpu.l2_bytes * _USABLE))
    fetched = groups * math.ceil(math.ceil(vectors / groups) * cpu.lanes / LINE)  # a group may end within a line
    first_loads = min(pattern.columns * _bands(pattern, cpu), walk.loads)
    return {
        "multiply": walk.multiplies * vectors,
        "stall": walk.multiplies * vectors * max(CHAINS * groups / (rows * vectors) - 1, 0),
        "wide_load" if cpu.lanes == 16 else "load": walk.loads * vectors,
        "weight": walk.multiplies * groups,
        "index": walk.indices * groups,
        "output_pass": walk.passes * lines,
        "loop": walk.loops * groups,
        "surprise": walk.surprises * groups,
        "l2_line": (walk.loads - first_loads) * fetched * beyond_l1,
        "l3_line": walk.loads * lines * beyond_l2,
        "input_line": first_loads * lines,
        "output_line": pattern.rows * lines,
    }


def _lone_token_work(format: Interleaved, pattern: Pattern, size: int, cpu: Cpu) -> Work:
    edges = {"input_line": pattern.columns * _bands(pattern, cpu), "output_line": 3 * pattern.rows}
    return {"call": 1, "byte": size, "gather_1": format.values(pattern), "scatter": format.segments(pattern)} | edges


def _bands(pattern: Pattern, cpu: Cpu) -> int:
    """A band's outputs take a quarter of the L2 cache."""
    return math.ceil(pattern.rows * 4 * _FEATURE_BYTES / cpu.l2_bytes)


def _walk(format: Any, pattern: Pattern) -> Walk:
    return next(_WALKS[kind] for kind in type(format).__mro__ if kind in _WALKS)(format, pattern)


def _dense(format: Dense, pattern: Pattern) -> Walk:
    size, passes = format.values(pattern), pattern.rows * math.ceil(pattern.columns / format.tile)
    height = max(min(format.height, pattern.rows), 1)
    return Walk(size, size / height, 0, passes, passes / height, height, height, format.tile)


def _csr(format: Csr, pattern: Pattern) -> Walk:
    count, rows = pattern.nonzeros, pattern.rows
    return Walk(count, count, count, rows, rows, 1, 1, pattern.columns)


def _sliced(format: Sliced, pattern: Pattern) -> Walk:
    (tall, wide), blocks, segments = format.block, format.blocks(pattern), format.segments(pattern)
    loops, rows = segments / format.height, format.height * tall
    return Walk(format.values(pattern), blocks * wide, blocks, segments * tall, loops, rows, tall, format.tile)


def _ell(format: Ell, pattern: Pattern) -> Walk:
    (tall, wide), slots, passes = format.block, format.slots(pattern), format.passes(pattern)
    loops, rows = passes / format.height, format.height * tall
    return Walk(format.values(pattern), slots * wide, slots, passes * tall, loops, rows, tall, format.tile)


def _hyb(format: Hyb, pattern: Pattern) -> Walk:
    slots = format.values(pattern)
    passes = format.head.passes(pattern) + format.tail_segments(pattern)
    return Walk(slots, slots, slots, passes, passes / format.height, format.height, 1, format.tile)


def _n_of_m(format: NOfM, pattern: Pattern) -> Walk:
    slots, passes = format.values(pattern), pattern.rows * math.ceil(pattern.columns / format.tile)
    return Walk(slots, slots, _DECODING * slots, passes, passes / format.height, format.height, 1, format.tile)


def _register_tiles(format: RegisterTiles, pattern: Pattern) -> Walk:
    loads, passes, height = format.loads(pattern), format.segments(pattern), format.height
    surprises = passes * (height - 2) * math.sqrt(1 - pattern.live_density)
    return Walk(format.values(pattern), loads, loads, passes, passes, height, height, format.tile, surprises)


_WALKS: dict[type[Format], Callable[[Any, Pattern], Walk]] = {
    Csr: _csr,
    Dense: _dense,
    Ell: _ell,
    Hyb: _hyb,
    NOfM: _n_of_m,
    RegisterTiles: _register_tiles,
    Sliced: _sliced,
}


def _row_work(format: RowFormat, pattern: Pattern, tokens: int, cpu: Cpu, value_bytes: int, density: float) -> Work:
    if isinstance(format, Switched):
        half = Csc() if tokens == 1 and density <= SWITCH_DENSITY else Gathered(tallest=format.tallest)
        return _row_work(half, pattern, tokens, cpu, value_bytes, density)
    size = stored_bytes(format, pattern, value_bytes)
    common = {"call": 1, "row_input": tokens * pattern.columns, "row_output": tokens * pattern.rows}
    if isinstance(format, Csc):
        columns = tokens * density * pattern.columns * format.bands(pattern.rows, pattern.nonzeros)
        updates = tokens * density * format.blocks(pattern) * math.ceil(format.height / cpu.lanes)
        return common | {"byte": size * min(tokens * density, 1), "scatter": updates, "scattered_column": columns}
    if isinstance(format, Gathered):
        width = 1 if tokens == 1 else NARROW if tokens <= NARROW else WIDE
        steps = pattern.nonzeros * math.ceil(tokens / width)
        far = steps * max(1 - cpu.l1_bytes / (4 * width * max(pattern.columns, 1)), 0)
        return common | {
            "byte": size,
            f"gather_{width}": steps,
            "far_gather": far,
            "gathered_row": tokens * pattern.rows,
        }
    vectors = padded_rows(pattern) * pattern.columns / cpu.lanes
    expands = vectors * isinstance(format, BitmaskColumns)
    if tokens <= MOST_LISTED_TOKENS:
        read = 1 - (1 - density) ** tokens
        columns = pattern.columns * format.bands(pattern.rows, pattern.rows * pattern.columns)
        counts = {"byte" if expands else "streamed_byte": size, "expand": expands, "listed_multiply": vectors}
        counts |= {"further_token": vectors * (tokens - 1), "masked_column" if expands else "listed_column": columns}
        return common | {kind: read * count for kind, count in counts.items()}
    blocks = math.ceil(tokens / TOKEN_BLOCK)
    counts = {"byte": size, "expand": expands, "staged_vector": vectors}
    return common | {kind: blocks * count for kind, count in counts.items()} | {"staged_multiply": vectors * tokens}


def _lookup_work(format: Lookup, pattern: Pattern, tokens: int, cpu: Cpu, value_bytes: int, density: float) -> Work:
    share = tokens * density
    work = {"call": 1, "row_output": tokens * pattern.rows, "byte": share * stored_bytes(format, pattern, value_bytes)}
    if isinstance(format, DenseLookup):
        return work | {"listed_multiply": share * format.values(pattern) / cpu.lanes}
    return work | {"scatter": share * pattern.nonzeros, "scattered_column": share * pattern.columns}
