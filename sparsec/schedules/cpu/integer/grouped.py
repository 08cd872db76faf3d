"""Read weights that have a scale for each group of inputs, for the few-token kernels."""

from tvm import tirx

from sparsec.formats.few_tokens.base import UNIT
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.few_tokens.band import Band
from sparsec.schedules.tir import Expr, ceil_div, divide, let, splat


class GroupedColumn:
    """Reads one input's weights down a band, as fp32."""

    streams = 2  # each has three addresses

    def __init__(self, band: Band, column: Expr, cpu: Cpu) -> None:
        self._lanes, self._halved = cpu.lanes, "nibbles" in band.arrays
        group = let(band.arrays["group"][0])
        start = let(band.first * ceil_div(band.inputs, group) + divide(column, group) * band.height)
        self._zeros, self._scales = band.arrays["zeros"] + start, band.arrays["values"] + start
        first = let((band.first * band.inputs + column * band.height) >> int(self._halved))
        self._levels = band.arrays["nibbles" if self._halved else "bytes"] + first

    def read(self, row: Expr) -> list[Expr]:
        lanes, whole, shift = self._lanes, f"int32x{self._lanes}", int(self._halved)
        stored = [
            let(self._levels.load((row >> shift) + at, lanes).astype(whole)) for at in range(0, UNIT >> shift, lanes)
        ]
        if self._halved:
            low, four = (splat(tirx.const(bits, "int32"), lanes) for bits in (15, 4))
            stored = [*(both & low for both in stored), *(both >> four for both in stored)]
        return [
            (levels - self._zeros.load(row + at, lanes).astype(whole)).astype(f"float32x{lanes}")
            * self._scales.load(row + at, lanes)
            for at, levels in zip(range(0, UNIT, lanes), stored, strict=True)
        ]

    def prefetch(self, row: Expr) -> None:
        """The streams are plain enough for the processor."""
