"""What every epilogue step offers to kernels, passes and the cost model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
from tvm import tirx


@dataclass(frozen=True, eq=False)
class Step(ABC):
    """One operation on a layer's result. A kernel loads what the step asks for, in whatever lanes suit it.

    A field that is an array has one value for each output feature. Any other field is compiled into the kernel.
    """

    operands: ClassVar[int] = 0  # how many tensors of the result's shape it reads
    mixes_features: ClassVar[bool] = False  # then no feature can be dropped
    uncompiled: ClassVar[tuple[str, ...]] = ()  # fields that `apply` does not read

    @property
    @abstractmethod
    def name(self) -> str:
        """As `layer.fused` shows it."""

    @abstractmethod
    def apply(self, value: tirx.Expr, constants: Sequence[tirx.Expr], operands: Sequence[tirx.Expr]) -> tirx.Expr:
        """The step's result. All expressions have the same number of lanes."""

    @abstractmethod
    def evaluate(self, values: np.ndarray, *operands: np.ndarray) -> np.ndarray:
        """The same when compiling, on [..., features]. NaN stands for a value that is not known yet."""

    @property
    def cost(self) -> float:
        """For each value, in exponentials. The price of a product includes a multiply-add on its result."""
        return 0.3 * self.operands

    @property
    def constants(self) -> tuple[np.ndarray, ...]:
        """The fp32 vectors whose entries `apply` is given."""
        return tuple(self._vectors().values())

    @property
    def key(self) -> tuple[object, ...]:
        """Steps with equal keys generate the same code."""
        skipped = {*self.uncompiled, *self._vectors()}
        compiled = (getattr(self, field.name) for field in fields(self) if field.name not in skipped)
        return (type(self).__module__, type(self).__qualname__, len(self.constants), *compiled)

    def of_features(self, kept: np.ndarray) -> Self:
        """The step for only the features that this mask keeps."""
        return replace(self, **{name: vector[kept] for name, vector in self._vectors().items()})

    def _vectors(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def step_constants(steps: Sequence[Step]) -> list[np.ndarray]:
    return [np.asarray(constant, np.float32) for step in steps for constant in step.constants]


def known_results(steps: Sequence[Step], values: np.ndarray, operands: Sequence[np.ndarray]) -> np.ndarray:
    """Each feature after the steps, where it is a finite constant, and NaN elsewhere."""
    with np.errstate(all="ignore"):
        for step in steps:
            values, operands = step.evaluate(values, *operands[: step.operands]), operands[step.operands :]
    return np.where(np.isfinite(values), values, np.nan)
