"""A run of steps, as a kernel sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from tvm import tirx

from sparsec.epilogues.step import Step


@dataclass(frozen=True)
class Steps:
    """Compares and prints by the code that it needs, not by its constants, so it can key a kernel."""

    keys: tuple[tuple[object, ...], ...]
    steps: tuple[Step, ...] = field(compare=False, repr=False)

    @staticmethod
    def of(steps: Sequence[Step]) -> "Steps":
        return Steps(tuple(step.key for step in steps), tuple(steps))

    def __bool__(self) -> bool:
        return bool(self.steps)

    @property
    def constant_count(self) -> int:
        return sum(len(step.constants) for step in self.steps)

    @property
    def operand_count(self) -> int:
        return sum(step.operands for step in self.steps)

    def constants(self) -> np.ndarray:
        """All steps' constants, as [constant][feature]."""
        vectors = [vector for step in self.steps for vector in step.constants]
        return np.array(vectors or [np.zeros(1)], np.float32)

    def split(self, starts_second: Callable[[Step], bool]) -> tuple["Steps", "Steps"]:
        at = next((at for at, step in enumerate(self.steps) if starts_second(step)), len(self.steps))
        return Steps.of(self.steps[:at]), Steps.of(self.steps[at:])

    def split_at_norm(self) -> tuple["Steps", "Steps"]:
        return self.split(lambda step: step.mixes_features)

    def apply(self, value: tirx.Expr, constants: Sequence[tirx.Expr], operands: Sequence[tirx.Expr]) -> tirx.Expr:
        for step in self.steps:
            own = len(step.constants)
            value = step.apply(value, constants[:own], operands[: step.operands])
            constants, operands = constants[own:], operands[step.operands :]
        return value
