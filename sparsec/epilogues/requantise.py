"""The step that rounds a layer's result to its output's 8-bit grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from tvm import tirx

from sparsec.epilogues.step import Step


@dataclass(frozen=True)
class Requantise(Step):
    """The grid is passed as constants, so that layers with different grids share their code."""

    scale: float
    zero_point: int
    features: int

    uncompiled = ("scale", "zero_point", "features")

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

    def evaluate(self, values: np.ndarray, *operands: np.ndarray) -> np.ndarray:
        inverse, low, high, scale = self.constants
        return np.rint(np.clip(values.astype(np.float32) * inverse, low, high)) * scale

    def of_features(self, kept: np.ndarray) -> Self:
        return replace(self, features=int(kept.sum()))
