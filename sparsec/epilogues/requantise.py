"""The step that rounds a layer's result to its output's 8-bit grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from sparsec.epilogues.step import Step


@dataclass(frozen=True)
class Requantise(Step):
    """The grid is passed as constants, so that layers with different grids share their code."""

    scale: float
    zero_point: int
    features: int

    @property
    def name(self) -> str:
        return "requantise"

    @property
    def constants(self) -> tuple[np.ndarray, ...]:
        values = (1 / self.scale, -self.zero_point, 255 - self.zero_point, self.scale)
        return tuple(np.full(self.features, value, np.float32) for value in values)

    def apply(self, value: tirx.Expr, constants: Sequence[tirx.Expr], operands: Sequence[tirx.Expr]) -> tirx.Expr:
        inverse, low, high, scale = constants
        return tirx.nearbyint(tirx.min(tirx.max(value * inverse, low), high)) * scale
