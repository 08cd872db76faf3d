"""Every weight, zeros included, in the order in which a register tile reads them."""

from dataclasses import dataclass

import numpy as np

from sparsec.formats.format import Arrays, Format
from sparsec.sparsity.matrix import Matrix


@dataclass(frozen=True)
class Dense(Format):
    """For each tile of columns: groups of `height` rows, each stored column by column, then the rows left over."""

    family = "dense"
    height: int = 6
    tile: int = 96

    @property
    def row_multiple(self) -> int:
        return self.height

    def pack(self, matrix: Matrix) -> Arrays:
        values, weight = np.empty(matrix.size, np.float32), matrix.dense()
        for stored, part in self._pairs(values, weight):
            stored[...] = part
        return (values,)

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        weight = np.empty(shape, np.float32)
        for stored, part in self._pairs(arrays[0], weight):
            part[...] = stored
        return weight

    def _pairs(self, values: np.ndarray, weight: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Matching views of the packed values and of the matrix."""
        rows, columns = weight.shape
        groups = rows // self.height
        grouped = groups * self.height
        pairs: list[tuple[np.ndarray, np.ndarray]] = []
        for start in range(0, columns, self.tile):
            part = weight[:, start : start + self.tile]
            width = part.shape[1]
            stored = values[start * rows : (start + width) * rows]
            whole = part[:grouped].reshape(groups, self.height, width).swapaxes(1, 2)
            pairs.append((stored[: grouped * width].reshape(whole.shape), whole))
            pairs.append((stored[grouped * width :].reshape(rows - grouped, width), part[grouped:]))
        return pairs
