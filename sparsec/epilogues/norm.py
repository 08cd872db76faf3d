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

    @property
    def name(self) -> str:
        return "layer_norm" if self.centred else "rms_norm"

    @property
    def key(self) -> tuple[object, ...]:
        return (self.name, self.epsilon)

    @property
    def constants(self) -> tuple[np.ndarray, ...]:
        return (self.gain, self.shift)

    def apply(self, value: tirx.Expr, constants: Sequence[tirx.Expr], operands: Sequence[tirx.Expr]) -> tirx.Expr:
        return value * constants[0] + constants[1]
