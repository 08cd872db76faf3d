"""The number types: one class for each, and the table of those that a processor has."""

from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.bfloat16 import Bfloat16
from sparsec.schedules.cpu.encodings.encoding import Encoding
from sparsec.schedules.cpu.encodings.levels import Levels
from sparsec.schedules.cpu.encodings.scaled import Q15, BytePairs, ByteQuads
from sparsec.schedules.cpu.integer.dot import dot_for


def encodings_of(cpu: Cpu) -> list[Encoding]:
    """Those that convert a layer's input. `Widened` and `GroupedLevels` follow from its weight."""
    dot = dot_for(cpu)
    in_bytes = [Levels(dot, 2), BytePairs()] if dot.saturating else [ByteQuads(dot)]
    return [Levels(dot), Q15(), *([Bfloat16()] if "avx512_bf16" in cpu.features else []), *in_bytes]
