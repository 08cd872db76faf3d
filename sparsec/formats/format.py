"""What every storage format offers."""

import re
from abc import ABC, abstractmethod

import numpy as np

from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

Arrays = tuple[np.ndarray, ...]


def family_of(name: str) -> str:
    """Of a format's name, which is all that a stored module keeps of it."""
    return re.split("[^a-z]", name)[0]


class Named(ABC):
    """What a layer can be given: a frozen dataclass whose repr keys generated code and tuning records."""

    @property
    @abstractmethod
    def name(self) -> str:
        """Lower case, and starting with the family: "dense", "bsr4x1"."""

    @property
    def family(self) -> str:
        return family_of(self.name)

    @property
    def is_dense(self) -> bool:
        return self.family == "dense"

    @property
    def spellings(self) -> set[str]:
        """What a user may call it: "bsr1x4-int8" is also "bsr1x4" and "bsr", and "nm2:4" is also "2:4"."""
        stored = re.split("[-+]", self.name)[0]
        return {self.name, stored, self.family, *re.findall(r"\d+:\d+", stored)}


class Format(Named):
    """A way to store a weight for a CPU. Its fields are its tile sizes."""

    @property
    def gathered(self) -> bool:
        """Whether the values that one instruction multiplies belong to any inputs, and not to neighbours."""
        return False

    @property
    def row_multiple(self) -> int:
        """A weight may be cut into bands at multiples of this, at no loss."""
        return 16

    def tiles_of_row(self, columns: int) -> float:
        """Where a row passes through the registers only for the tiles in which it has a weight, how many there are."""
        return 1

    def refusal(self, pattern: Pattern) -> str | None:
        """Why it cannot hold this weight."""
        return None

    def values(self, pattern: Pattern) -> float:
        """An estimate of how many it stores, zeros included."""
        return pattern.nonzeros

    @abstractmethod
    def bytes(self, pattern: Pattern) -> int:
        """An estimate of the packed size, indices included."""

    @abstractmethod
    def pack(self, matrix: Matrix) -> Arrays:
        """Flat arrays, with the values last. Their number and types do not depend on the matrix."""

    @abstractmethod
    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        """The dense matrix that was packed."""
