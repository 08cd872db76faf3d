"""A format whose values are of another number type than fp32."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparsec.formats.format import Arrays, Format
from sparsec.schedules.cpu.encodings.conversion import Conversion
from sparsec.schedules.cpu.encodings.encoding import Encoding
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

_PLAIN_GROUP = 64  # inputs that are converted together where they share no scale


@dataclass(frozen=True)
class Encoded(Format):
    """The encoding's table, and then the format's arrays."""

    format: Any
    encoding: Encoding
    # Inputs are divided by these, and their weights multiplied, so that no input drowns those that share its scale.
    loudness: np.ndarray | None = field(default=None, repr=False, compare=False)

    @property
    def name(self) -> str:
        return f"{self.format.name}-{self.encoding.name}"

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
    def conversion(self) -> Conversion:
        return Conversion(self.encoding, self.group, self.gathered)

    def refusal(self, pattern: Pattern) -> str | None:
        return self.format.refusal(pattern)

    def values(self, pattern: Pattern) -> float:
        return float(self.format.values(pattern))

    def bytes(self, pattern: Pattern) -> int:
        word, records = self.encoding.word, math.ceil(pattern.columns / self.group) * self.encoding.record
        spared = (4 - word.bytes) * self.values(pattern) if word.inputs == 1 else 0
        return round(self.format.bytes(pattern) - spared + 4 * pattern.rows * max(records, 1))

    def pack(self, matrix: Matrix) -> Arrays:
        stored, table = self.encoding.encode(self.balanced(matrix), self.group)
        *indices, values = self.format.pack(stored)
        return table, *indices, values.astype(self.encoding.word.dtype) if values.dtype == np.float32 else values

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        balanced = self.encoding.decode(self.format.unpack(arrays[1:], shape), arrays[0], self.group)
        return balanced if self.loudness is None else balanced / self.loudness

    def balanced(self, matrix: Matrix) -> Matrix:
        return matrix if self.loudness is None else Matrix(matrix.csr.multiply(self.loudness[None]))
