"""How long a linear layer takes in each format, on one core."""

import math

from sparsec.formats import Format
from sparsec.formats.csr import Csr
from sparsec.formats.sliced import Sliced
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.panels import PANEL, granule
from sparsec.sparsity.pattern import Pattern

_CYCLES_PER_SECOND = 3e9
_BYTES_PER_CYCLE = 6  # for weights, which come from memory
_L2_BYTES_PER_CYCLE = 32


def predict_seconds(format: Format, pattern: Pattern, tokens: int, cpu: Cpu) -> float:
    full, rest = divmod(tokens, PANEL)
    cycles = full * _panel_cycles(format, pattern, PANEL, cpu)
    if rest:
        cycles += _panel_cycles(format, pattern, math.ceil(rest / granule(cpu)) * granule(cpu), cpu)
    return max(cycles, format.bytes(pattern) / _BYTES_PER_CYCLE) / _CYCLES_PER_SECOND


def _panel_cycles(format: Format, pattern: Pattern, width: int, cpu: Cpu) -> float:
    """A core does two multiply-adds and two loads in a cycle."""
    vectors = width / cpu.lanes
    if isinstance(format, Sliced):
        (tall, wide), tile, blocks, segments = format.block, format.tile, format.blocks(pattern), format.segments(pattern)
    elif isinstance(format, Csr):
        tall, wide, tile, blocks, segments = 1, 1, pattern.columns, pattern.nonzeros, pattern.rows
    else:
        return pattern.rows * pattern.columns * max(vectors, 1.3) / 2 * 1.07
    missed = max(1 - cpu.l1_bytes / (4 * PANEL * max(min(tile, pattern.columns), 1)), 0)
    issue = max(tall * vectors * 1.1, (vectors + tall) * 1.15) / 2
    fetch = missed * 4 * width / _L2_BYTES_PER_CYCLE * 1.5
    return blocks * wide * max(issue, fetch) + segments * (tall * vectors * 1.5 + 6)
