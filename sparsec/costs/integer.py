"""The offers of the integer formats, and how long their kernels take on one core."""

import math
from collections.abc import Iterator

import numpy as np

from sparsec.costs.choice import asked_format
from sparsec.costs.linear import SINGLE_CALLS, Demand, linear_offers
from sparsec.formats.convolution.tiling import Window
from sparsec.formats.integer import Integer, IntegerBlocks, IntegerDense
from sparsec.formats.integer.unfolded import Lines, Unfolded
from sparsec.hardware import Cpu
from sparsec.offers import Offer
from sparsec.ops import Convolution, Linear
from sparsec.options import Options
from sparsec.schedules.cpu.integer.dot import dot_for
from sparsec.schedules.cpu.integer.tiles import integer_formats
from sparsec.schedules.cpu.panels import PANEL
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern, find_pattern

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


def integer_offers(layer: Linear, demand: Demand, options: Options, cpu: Cpu) -> list[Offer]:
    """Few tokens leave the lanes empty, so the rows formats compete, widening the levels. Others must be asked for."""
    pattern, asked = layer.pattern, asked_format(layer.origin.name, options)
    assert pattern
    offers = [
        Offer(
            format,
            integer_seconds(format, pattern, demand.tokens, cpu),
            format.bytes(pattern),
            other_seconds=SINGLE_CALLS[demand.varies] * integer_seconds(format, pattern, 1, cpu),
        )
        for format in integer_formats(cpu, pattern.columns)
    ]
    unanswered = not any(offer.answers(asked) for offer in offers)
    floating = linear_offers(layer, demand, options, cpu)
    return offers + [o for o in floating if o.format.layout == "rows" or (unanswered and o.answers(asked))]


def convolution_offers(layer: Convolution, window: Window, batch: int, pixels: int, cpu: Cpu) -> list[Offer]:
    """Blocks may lie along the channels or along the file's own order, so both are tried."""

    def offers(weight: Matrix, whole_groups: bool) -> Iterator[Offer]:
        for by_tap in (False, True)[: 1 + (window.taps > 1)]:
            lines = Lines(window.taps, layer.groups, by_tap)
            arranged = lines.arranged(weight)
            pattern = layer.pattern if layer.pattern and arranged is layer.weight else find_pattern(arranged)
            for format in integer_formats(cpu, pattern.columns):
                repeats = by_tap and not isinstance(format, IntegerBlocks)
                if not repeats and not (layer.groups > 1 and isinstance(format, IntegerDense)):
                    seconds = batch * integer_seconds(format, pattern, pixels, cpu)
                    yield Offer(Unfolded(format, window, lines, whole_groups), seconds, format.bytes(pattern))

    dense_groups = offers(Matrix(np.ones(layer.weight.shape, np.int8)), True) if layer.groups > 1 else ()
    return [*offers(layer.weight, False), *dense_groups]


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
