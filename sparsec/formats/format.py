"""What every storage format offers."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

Arrays = tuple[np.ndarray, ...]


class Format(ABC):
    """A frozen dataclass whose fields are its tile sizes, so that its repr can key generated code."""

    layout: ClassVar[str] = "panels"  # of the activations that its kernel reads: "panels" or "rows"

    @property
    @abstractmethod
    def name(self) -> str:
        """Lower case, and starting with the family: "dense", "bsr4x1"."""

    @property
    def row_multiple(self) -> int:
        """A weight may be cut into bands at multiples of this, at no loss."""
        return 16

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
