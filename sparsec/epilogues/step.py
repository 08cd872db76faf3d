"""What every epilogue step offers to a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from tvm import tirx


class Step(ABC):
    """One operation on a layer's result. A kernel loads what the step asks for, in whatever lanes suit it."""

    operands: ClassVar[int] = 0  # how many tensors of the result's shape it reads

    @property
    @abstractmethod
    def name(self) -> str:
        """As `layer.fused` shows it."""

    @property
    def key(self) -> tuple[object, ...]:
        """Steps with equal keys generate the same code."""
        return (type(self).__name__, len(self.constants))

    @property
    def constants(self) -> tuple[np.ndarray, ...]:
        """fp32 vectors with one value for each output feature."""
        return ()

    @abstractmethod
    def apply(self, value: tirx.Expr, constants: Sequence[tirx.Expr], operands: Sequence[tirx.Expr]) -> tirx.Expr:
        """The step's result. All expressions have the same number of lanes."""


def step_constants(steps: Sequence[Step]) -> list[np.ndarray]:
    return [np.asarray(constant, np.float32) for step in steps for constant in step.constants]
