"""The integer formats, sized for a processor."""

from sparsec.formats.integer import Integer, IntegerBlocks, IntegerDense, IntegerGathered
from sparsec.formats.integer.words import WORD
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.integer.dot import dot_for
from sparsec.schedules.cpu.panels import PANEL

_LONGEST_TILE = 4096  # offsets have 16 bits


def integer_formats(cpu: Cpu, inputs: int) -> list[Integer]:
    dot = dot_for(cpu)
    fitting = cpu.l1_bytes * 3 // 4 // PANEL
    # An instruction that adds to its own result needs eight independent sums to hide its latency.
    height = 1 if dot.saturating else max(8 * cpu.lanes // PANEL, 1)
    return [
        IntegerDense(tile=_even_tile(inputs, fitting), saturating=dot.saturating),
        IntegerBlocks(tile=_even_tile(inputs, fitting), height=height, saturating=dot.saturating),
        # It reads a quarter as much for each multiplication, so L2 keeps up, and longer rows have less padding.
        IntegerGathered(tile=_even_tile(inputs, 2 * fitting), saturating=dot.saturating),
    ]


def band_rows(format: Integer, inputs: int, cpu: Cpu) -> int:
    """For a convolution. With one tile the sums stay in L1; with more, a band must repay the loading of each."""
    return cpu.l1_bytes // (3 * 4 * PANEL) if inputs <= format.tile else cpu.l2_bytes // (8 * 4 * PANEL)


def _even_tile(inputs: int, usual: int) -> int:
    """The usual one, unless a little more spares a short last tile."""
    tile = usual * 4 // 3 if usual < inputs <= usual * 4 // 3 else usual
    return min(tile // WORD * WORD, _LONGEST_TILE)
