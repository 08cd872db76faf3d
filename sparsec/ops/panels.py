"""Operators on token panels. The first argument of each is the number of tokens."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToPanels:
    """From a row-major [..., features]."""


@dataclass(frozen=True)
class FromPanels:
    """To a row-major [..., features], which may be only some of the panels' features."""

    start: int = 0


@dataclass(frozen=True, eq=False)
class InPanels:
    """A layer or a chain whose tensor arguments and result are all panels."""

    inner: object
    starts: tuple[int, ...] = ()  # a chain may read parts of wider panels: the first feature in each argument
