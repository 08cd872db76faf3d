"""LayerNorm and RMSNorm: the steps that need a token's whole row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from sparsec.epilogues.step import Step


@dataclass(frozen=True, eq=False)
class Norm(Step):
    """The kernel subtracts the mean (if centred) and divides by sqrt(mean square + epsilon). `apply` does the rest.

    Take the mean square after subtracting the mean: E[x²] - E[x]² loses every digit when the mean is large.
    """

    centred: bool
    epsilon: float
    gain: np.ndarray
    shift: np.ndarray

    mixes_features = True

    @property
    def name(self) -> str:
        return "layer_norm" if self.centred else "rms_norm"

    @property
    def cost(self) -> float:
        return 0.4 if self.centred else 0.3

    def apply(self, value: tirx.Expr, constants: Sequence[tirx.Expr], operands: Sequence[tirx.Expr]) -> tirx.Expr:
        return value * constants[0] + constants[1]

    def evaluate(self, values: np.ndarray, *operands: np.ndarray) -> np.ndarray:
        values = values - values.mean(axis=-1, keepdims=True) if self.centred else values
        return values / np.sqrt(np.mean(values**2, axis=-1, keepdims=True) + self.epsilon) * self.gain + self.shift
