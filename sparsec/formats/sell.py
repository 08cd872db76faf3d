"""Sliced ELL, the usual choice for unstructured zeros."""

from dataclasses import dataclass

from sparsec.formats.sliced import Sliced


@dataclass(frozen=True, kw_only=True)
class Sell(Sliced):
    @property
    def name(self) -> str:
        return "sell"
