"""What every storage format offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

Arrays = tuple[np.ndarray, ...]


class Named(ABC):
    """What a layer can be given: a frozen dataclass whose repr keys generated code and tuning records."""

    @property
    @abstractmethod
    def family(self) -> str:
        """In lower case: "dense", "bsr"."""

    @property
    def name(self) -> str:
        """With the sizes that tell the members of a family apart: "bsr4x1"."""
        return self.family

    @property
    def is_dense(self) -> bool:
        return self.family == "dense"

    @property
    def spellings(self) -> set[str]:
        """What a user may call it."""
        return {self.name, self.family}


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

    def in_bands(self, matrix: Matrix, edges: Sequence[int]) -> Iterable[Matrix]:
        """What `pack` is to be given for the rows between each two edges."""
        source = matrix.dense() if self.is_dense else matrix.csr
        return (Matrix(source[start:end]) for start, end in pairwise(edges))

    def values(self, pattern: Pattern) -> float:
        """An estimate of how many it stores, zeros included."""
        return pattern.rows * pattern.columns if self.is_dense else pattern.nonzeros

    def bytes(self, pattern: Pattern) -> int:
        """An estimate of the packed size. A format that has indices adds them."""
        return round(4 * self.values(pattern))

    @abstractmethod
    def pack(self, matrix: Matrix) -> Arrays:
        """Flat arrays, with the values last. Their number and types do not depend on the matrix."""

    @abstractmethod
    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        """The dense matrix that was packed."""
