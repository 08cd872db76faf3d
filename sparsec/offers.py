"""A format's bid for a layer."""

import re
from dataclasses import dataclass

from sparsec.formats.format import Format
from sparsec.plan import Candidate


@dataclass(frozen=True)
class SecondCopy:
    """The weight once more, in a few-token format, for the calls that have at most so many tokens."""

    format: Format
    most_tokens: int


@dataclass(frozen=True)
class Offer:
    """Several offers may share a name, and differ in their schedule parameters, which the format's repr shows."""

    format: Format
    seconds: float = float("inf")  # the layer with its epilogue, on one thread, with cold weights
    bytes: int = 0
    refusal: str | None = None
    measured: bool = False
    remark: str | None = None  # a clause for the reason, should this offer win
    other_seconds: float = 0.0  # of the one-token calls that are expected for each call at the planned size
    second_copy: SecondCopy | None = None

    @property
    def cost(self) -> float:
        return self.seconds + self.other_seconds

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.format.name, self.seconds, self.bytes, self.refusal, self.measured)

    @property
    def is_dense(self) -> bool:
        return family_of(self.format.name) == "dense"

    def answers(self, asked: str) -> bool:
        return asked in spellings(self.format.name)


def family_of(name: str) -> str:
    return re.split("[^a-z]", name)[0]


def spellings(name: str) -> set[str]:
    """What a user may call a format: "bsr1x4-int8" is also "bsr1x4" and "bsr", and "nm2:4" is also "2:4"."""
    stored = re.split("[-+]", name)[0]
    return {name, stored, family_of(name), *re.findall(r"\d+:\d+", stored)}
