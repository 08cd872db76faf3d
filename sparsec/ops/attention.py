"""Attention as one operator."""

from dataclasses import dataclass, field
from typing import Literal

from sparsec.ops.quantised import ScoreQuantisation


@dataclass(frozen=True)
class Heads:
    """Where a query, key or value lies in its argument.

    By layout, the argument is "heads": [batch, count, tokens, size]; "tokens": [batch, tokens, features]; or
    "panels", the same in token panels. In the last two, head h starts at feature `start + h * step`. A "cache" is
    like "heads", but each head has room for more tokens than it holds.
    """

    layout: Literal["heads", "tokens", "panels", "cache"]
    count: int
    size: int
    features: int = 0
    start: int = 0
    step: int = 0
    rotated: int = 0  # so many first features are read as x * cos + concat(-second half, first half) * sin
    interleaved: bool = False  # the pairs that are rotated are neighbours, and not a half apart
    stored: str = "float32"  # a cache may be float16


@dataclass(frozen=True)
class Attention:
    """softmax(scale * query keyᵀ + mask) value, as [batch, queries, heads * value size].

    The arguments are the query, key and value; then cos and sin, as [batch, tokens, rotated], for each that is
    rotated; then the mask, [batch or 1, heads or 1, queries or 1, keys]. With fewer key or value heads, neighbouring
    query heads share one.

    A packed batch is one sequence, with the kept tokens of all. Before its mask, which is still that of the padded
    batch, come each sequence's offset among those tokens, and each token's row in the padded batch.
    """

    query: Heads
    key: Heads
    value: Heads
    scale: float
    masked: bool
    zero_nan: bool = False  # a query whose softmax is NaN, as when all its keys are masked, gives zeros
    grids: ScoreQuantisation = field(default_factory=ScoreQuantisation)
    cap: float = 0.0  # if not zero, the scaled scores s become cap * tanh(s / cap) before the mask is added
    packed: bool = False

    @property
    def operands(self) -> tuple[Heads, Heads, Heads]:
        return self.query, self.key, self.value


@dataclass(frozen=True)
class PlacedAttention:
    """With its layouts decided. The batch, queries and keys come before the arguments, and the mask is tiled."""

    attention: Attention
    result: Heads
