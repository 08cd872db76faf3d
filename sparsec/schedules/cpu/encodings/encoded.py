"""A format with a number type. Every weight is packed and measured as such a pair."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from sparsec.formats.format import Arrays, Format
from sparsec.schedules.cpu.encodings.conversion import Conversion
from sparsec.schedules.cpu.encodings.encoding import Encoding
from sparsec.schedules.cpu.encodings.widened import Widened, widened
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern
from sparsec.sparsity.quantised import QuantisedMatrix

_PLAIN_GROUP = 64  # inputs that are converted together where they share no scale


@dataclass(frozen=True)
class Encoded(Format):
    """The encoding's table, if it has one, and then the format's arrays."""

    format: Any
    encoding: Encoding
    # Inputs are divided by these, and their weights multiplied, so that no input drowns those that share its scale.
    loudness: np.ndarray | None = field(default=None, repr=False, compare=False)

    @property
    def family(self) -> str:
        return str(self.format.family)

    @property
    def name(self) -> str:
        return f"{self.format.name}-{self.encoding.name}" if self.encoding.tabled else str(self.format.name)

    @property
    def spellings(self) -> set[str]:
        return {self.name, *self.format.spellings}

    @property
    def row_multiple(self) -> int:
        return int(self.format.row_multiple)

    @property
    def gathered(self) -> bool:
        return bool(self.format.gathered)

    @property
    def group(self) -> int:
        return int(self.format.tile) if self.encoding.scales_tiles else _PLAIN_GROUP

    @property
    def conversion(self) -> Conversion | None:
        return Conversion(self.encoding, self.group, self.gathered) if self.encoding.converts else None

    def refusal(self, pattern: Pattern) -> str | None:
        return self.format.refusal(pattern)

    def values(self, pattern: Pattern) -> float:
        return float(self.format.values(pattern))

    def bytes(self, pattern: Pattern) -> int:
        """A format of single weights has counted them as fp32."""
        encoding, tiles = self.encoding, math.ceil(pattern.columns / self.group)
        spared = (4 - np.dtype(encoding.dtype).itemsize) * self.values(pattern) if encoding.word.inputs == 1 else 0
        table = 4 * pattern.rows * max(tiles * encoding.record, 1) * encoding.tabled
        return round(self.format.bytes(pattern) - spared + table)

    def in_bands(self, matrix: Matrix, edges: Sequence[int]) -> Iterable[Matrix]:
        if self.encoding.reads_levels and isinstance(matrix, QuantisedMatrix):
            return (matrix.rows(slice(*band)) for band in pairwise(edges))
        return super().in_bands(matrix, edges)

    def pack(self, matrix: Matrix) -> Arrays:
        numbers, table = self.encoding.encode(self.balanced(matrix), self.group)
        arrays = (self.encoding.stored(own) if own.dtype == np.float32 else own for own in self.format.pack(numbers))
        return (table, *arrays) if self.encoding.tabled else tuple(arrays)

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        if not self.encoding.tabled:
            return self.format.unpack((*arrays[:-1], widened(arrays[-1])), shape)
        balanced = self.encoding.decode(self.format.unpack(arrays[1:], shape), arrays[0], self.group)
        return balanced if self.loudness is None else balanced / self.loudness

    def balanced(self, matrix: Matrix) -> Matrix:
        return matrix if self.loudness is None else Matrix(matrix.csr.multiply(self.loudness[None]))


def encoded(format: Format, stored: str) -> Encoded:
    """A format that has no number type of its own holds its layer's."""
    return format if isinstance(format, Encoded) else Encoded(format, Widened(stored))
