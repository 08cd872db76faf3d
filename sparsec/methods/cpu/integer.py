"""Linear layers that multiply integers, and how long their kernels take on one core."""

import math
from dataclasses import dataclass

from sparsec.formats.integer import Integer, IntegerDense
from sparsec.hardware import Cpu
from sparsec.methods.cpu.panels import PanelMethod
from sparsec.ops.quantised import IntegerLinear
from sparsec.passes.select.site import Site
from sparsec.schedules.cpu.integer.dot import dot_for
from sparsec.schedules.cpu.integer.tiles import integer_formats
from sparsec.schedules.cpu.panels import PANEL
from sparsec.sparsity.pattern import Pattern

# Nanoseconds for one word times one vector: dense, in blocks and gathered. Those of pmadd, and the prices below, were
# measured on Zen 3. The others count the instructions on the busiest port.
_MULTIPLY = {
    "pmadd": (0.3, 0.32, 0.5),
    "vnni": (0.19, 0.34, 0.72),
    "sdot": (0.2, 0.3, 0.6),
    "smull": (0.9, 0.95, 1.2),
    "portable": (3.0, 3.0, 3.3),
}
_SUMS_PASS, _QUANTISE, _FINISH = 0.5, 1.0, 0.8  # for a vector
_WORD, _SEGMENT, _BYTE, _CALL = 0.05, 2.0, 0.03, 600.0


@dataclass(frozen=True)
class IntegerPanels(PanelMethod):
    """Few tokens leave the lanes empty, so the few-token methods compete with it, widening the levels."""

    rounds_input = True
    cpu: Cpu

    def takes(self, site: Site) -> bool:
        return isinstance(site.layer, IntegerLinear)

    def candidates(self, site: Site) -> list[Integer]:
        return integer_formats(self.cpu, site.pattern.columns)

    def bytes(self, site: Site, format: Integer) -> int:
        return format.bytes(site.pattern)

    def seconds(self, site: Site, format: Integer, tokens: int) -> float:
        return integer_seconds(format, site.pattern, tokens, self.cpu)


def integer_seconds(format: Integer, pattern: Pattern, tokens: int, cpu: Cpu) -> float:
    """Quantising the input and finishing the sums included."""
    granule = 4 * cpu.lanes if format.gathered else cpu.lanes if isinstance(format, IntegerDense) else 16
    vectors, panels = math.ceil(max(tokens, 1) / granule) * granule / cpu.lanes, math.ceil(tokens / PANEL)
    dense, blocks, gathered = _MULTIPLY[dot_for(cpu).name]
    multiply = gathered if format.gathered else dense if isinstance(format, IntegerDense) else blocks
    words, segments = format.words(pattern), format.segments(pattern)
    for_each_vector = words * multiply + segments * _SUMS_PASS + pattern.columns * _QUANTISE + pattern.rows * _FINISH
    for_each_panel = words * _WORD + segments * _SEGMENT
    return 1e-9 * (_CALL + format.bytes(pattern) * _BYTE + vectors * for_each_vector + panels * for_each_panel)
