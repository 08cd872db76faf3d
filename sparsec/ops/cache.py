"""A decoder's keys and values, [batch, heads, tokens, size], which a caller may lend to be extended in place.

A lent cache has room for more tokens than it holds, so only these operators and attention can read one.
"""

from dataclasses import dataclass

from sparsec.ops import Kernel

WRITE_CACHE = "write_cache"  # the name of the importer's function (past, new, each sequence's start)


@dataclass(frozen=True, eq=False, kw_only=True)
class InPlace(Kernel):
    """If its first argument is a lent cache, its result is that same memory."""

    stored: str  # the type of a lent cache's values


@dataclass(frozen=True)
class Prefix:
    """The first tokens of a cache, where they lie."""


@dataclass(frozen=True)
class Room:
    """The tokens from the start of one head of a cache to that of the next, as a shape of one size."""


@dataclass(frozen=True)
class Wanted:
    """Of so many positions, how many of the last the caller wants logits for. Both are shapes of one size."""
