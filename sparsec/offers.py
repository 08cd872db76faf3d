"""A method's bid for a layer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

from sparsec.formats.format import Named
from sparsec.plan import Candidate

if TYPE_CHECKING:
    from sparsec.methods.method import Method

Layout: TypeAlias = Literal["panels", "rows", "sparse input", "image", "planes", "device"]


@dataclass(frozen=True)
class SecondCopy:
    """The weight once more, in a few-token format, for the calls that have at most so many tokens."""

    method: "Method"
    format: Named
    most_tokens: int


@dataclass(frozen=True)
class Offer:
    """Several offers may share a name, and differ in their schedule parameters, which the format's repr shows."""

    method: "Method"
    format: Named
    seconds: float = float("inf")  # the layer with its epilogue, on one thread, with cold weights
    bytes: int = 0
    refusal: str | None = None
    measured: bool = False
    remark: str | None = None  # a clause for the reason, should this offer win
    other_seconds: float = 0.0  # of the one-token calls that are expected for each call at the planned size
    second_copy: SecondCopy | None = None
    reserve: bool = False  # it counts only if no other offer can hold the layer, or has the name that was asked for

    @property
    def cost(self) -> float:
        return self.seconds + self.other_seconds

    @property
    def candidate(self) -> Candidate:
        plain = self.is_dense and (self.method.bits == 32 or self.method.rounds_input)
        return Candidate(self.format.name, self.seconds, self.bytes, self.refusal, self.measured, plain)

    @property
    def is_dense(self) -> bool:
        return self.format.is_dense

    def answers(self, asked: str) -> bool:
        return asked in self.format.spellings
