"""A loop, which Relax lacks. It is written as an If, so that every pass reaches its body as it reaches a branch:

start = Loop(count, *initial)
end = If(start, {LoopSteps(start), LoopValue(start), ...; LoopEnd(*next, *rows)}, start)
LoopSteps(end), LoopValue(end), ...
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Loop:
    """Takes the most steps, as a size, and then the first value of each tensor that is carried."""

    conditional: bool  # whether the first carried tensor is a bool that ends the loop when it is false


@dataclass(frozen=True)
class LoopEnd:
    """Takes the next value of each carried tensor, and then a row for each tensor that the loop stacks."""


@dataclass(frozen=True)
class LoopSteps:
    """The steps taken so far, as a shape of one size."""


@dataclass(frozen=True)
class LoopValue:
    """A carried tensor as it is now. After the loop the stacked ones follow, with a row for each possible step."""

    index: int
