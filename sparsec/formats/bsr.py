"""Block sparse rows: one index for each block, and one load of the input for all of a block's rows."""

from dataclasses import dataclass

from sparsec.formats.sliced import Sliced


@dataclass(frozen=True, kw_only=True)
class Bsr(Sliced):
    @property
    def name(self) -> str:
        return "bsr{}x{}".format(*self.block)
