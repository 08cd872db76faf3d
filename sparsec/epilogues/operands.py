"""Steps that combine the result with another tensor of its shape."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from sparsec.epilogues.step import Step


@dataclass(frozen=True)
class Residual(Step):
    operands = 1

    @property
    def name(self) -> str:
        return "residual"

    def apply(self, value: tirx.Expr, constants: Sequence[tirx.Expr], operands: Sequence[tirx.Expr]) -> tirx.Expr:
        return value + operands[0]

    def evaluate(self, values: np.ndarray, *operands: np.ndarray) -> np.ndarray:
        return values + operands[0]


@dataclass(frozen=True)
class Gate(Step):
    operands = 1

    @property
    def name(self) -> str:
        return "gate"

    def apply(self, value: tirx.Expr, constants: Sequence[tirx.Expr], operands: Sequence[tirx.Expr]) -> tirx.Expr:
        return value * operands[0]

    def evaluate(self, values: np.ndarray, *operands: np.ndarray) -> np.ndarray:
        return np.where((values == 0) | (operands[0] == 0), 0, values * operands[0])
