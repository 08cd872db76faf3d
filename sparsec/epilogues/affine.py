"""Steps that shift or scale each feature by a constant."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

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


def of_features(step: Step, kept: np.ndarray) -> Step:
    """The step for only some of its features. Steps of other kinds must have no constants."""
    if isinstance(step, Bias):
        return Bias(step.values[kept])
    return replace(step, factors=step.factors[kept], shift=step.shift[kept]) if isinstance(step, Scale) else step
