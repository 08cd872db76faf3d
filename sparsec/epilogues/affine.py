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

    @property
    def constants(self) -> tuple[np.ndarray, ...]:
        return (self.values,)

    def apply(self, value: tirx.Expr, constants: Sequence[tirx.Expr], operands: Sequence[tirx.Expr]) -> tirx.Expr:
        return value + constants[0]


@dataclass(frozen=True, eq=False)
class Scale(Step):
    """value * factors + shift, such as a BatchNorm that follows an activation."""

    factors: np.ndarray
    shift: np.ndarray
    label: str = "scale"

    @property
    def name(self) -> str:
        return self.label

    @property
    def constants(self) -> tuple[np.ndarray, ...]:
        return (self.factors, self.shift)

    def apply(self, value: tirx.Expr, constants: Sequence[tirx.Expr], operands: Sequence[tirx.Expr]) -> tirx.Expr:
        return value * constants[0] + constants[1]
