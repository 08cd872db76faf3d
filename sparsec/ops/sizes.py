"""Sizes that the host function works out once."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Computed:
    """Gives back the shape that it takes. TVM cannot see through it, so it cannot copy a long formula to every use."""


@dataclass(frozen=True)
class Draw:
    """A shape of one size, which differs each time that it is evaluated. Random numbers are hashed from it."""

    seeded: bool  # whether every opened module gives the same sequence
