"""A format's bid for a layer."""

import re
from dataclasses import dataclass

from sparsec.formats.format import Format
from sparsec.plan import Candidate


@dataclass(frozen=True)
class Offer:
    """Several offers may share a name, and differ in their schedule parameters, which the format's repr shows."""

    format: Format
    seconds: float = float("inf")  # the layer with its epilogue, on one thread, with cold weights
    bytes: int = 0
    refusal: str | None = None
    measured: bool = False
    imbalance: float = 1.0
    remark: str | None = None  # a clause for the reason, should this offer win

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.format.name, self.seconds, self.bytes, self.refusal, self.measured)

    def answers(self, asked: str) -> bool:
        """Whether it is what a user means by "bsr" or by "bsr4x1"."""
        return asked in (self.format.name, family_of(self.format.name))


def family_of(name: str) -> str:
    return re.split("[^a-z]", name)[0]
