"""Steps that shift or scale each feature by a constant."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from sparsec.epilogues.step import Step


@dataclass(frozen=True, eq=False)
class Bias(Step):
    values: np.ndarray

    @property
    def name(self) -> str:
        return "bias"

    def apply(self, value: tirx.Expr, constants: Sequence[tirx.Expr], operands: Sequence[tirx.Expr]) -> tirx.Expr:
        return value + constants[0]

    def evaluate(self, values: np.ndarray, *operands: np.ndarray) -> np.ndarray:
        return values + self.values


@dataclass(frozen=True, eq=False)
class Scale(Step):
    """value * factors + shift, such as a BatchNorm that follows an activation."""

    factors: np.ndarray
    shift: np.ndarray
    label: str = "scale"

    uncompiled = ("label",)

    @property
    def name(self) -> str:
        return self.label

    def apply(self, value: tirx.Expr, constants: Sequence[tirx.Expr], operands: Sequence[tirx.Expr]) -> tirx.Expr:
        return value * constants[0] + constants[1]

    def evaluate(self, values: np.ndarray, *operands: np.ndarray) -> np.ndarray:
        return np.where(self.factors == 0, 0, values * self.factors) + self.shift
