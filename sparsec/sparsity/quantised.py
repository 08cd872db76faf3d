"""A weight that the file stores as small integers and scales."""

from functools import cached_property

import numpy as np
import scipy.sparse

from sparsec.sparsity.matrix import Matrix


class QuantisedMatrix(Matrix):
    """levels * scales. Code that does not know this class sees those fp32 values.

    The levels have had their zero-point subtracted, so a zero is 0, and they can reach ±255. The scales are
    [outputs, groups]: one for every `group` inputs of a row, and usually one for the whole row.
    """

    def __init__(
        self, levels: np.ndarray, scales: np.ndarray, group: int | None = None, rounds_inputs: bool = False
    ) -> None:
        super().__init__(levels)
        self.levels = levels
        self.rounds_inputs = rounds_inputs  # the file lets each group of inputs be rounded to 8 bits
        self.group = max(min(group or self.shape[1], self.shape[1]), 1)
        groups = max(-(-self.shape[1] // self.group), 1)
        scales = np.asarray(scales, np.float32)
        self.scales = np.broadcast_to(scales if scales.ndim == 2 else scales.reshape(-1, 1), (self.shape[0], groups))

    @property
    def per_row(self) -> bool:
        return bool(self.scales.shape[1] == 1)

    @cached_property
    def group_extremes(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest of zero and each group's levels."""
        starts = np.arange(0, self.shape[1], self.group)
        low, high = (pick(pick.reduceat(self.levels, starts, axis=1), 0) for pick in (np.minimum, np.maximum))
        return low.astype(np.int16), high.astype(np.int16)

    @cached_property
    def csr(self) -> scipy.sparse.csr_array:
        matrix = Matrix(self.levels).csr
        rows = np.repeat(np.arange(self.shape[0]), np.diff(matrix.indptr))
        matrix.data *= self.scales[rows, matrix.indices // self.group]
        return matrix

    def dense(self) -> np.ndarray:
        if self.per_row:
            return np.multiply(self.levels, self.scales, dtype=np.float32)
        return np.multiply(
            self.levels, np.repeat(self.scales, self.group, axis=1)[:, : self.shape[1]], dtype=np.float32
        )

    def rows(self, rows: slice) -> "QuantisedMatrix":
        return QuantisedMatrix(self.levels[rows], self.scales[rows], self.group)

    def dense_rows(self, rows: slice) -> np.ndarray:
        return self.rows(rows).dense()

    def scaled(self, factors: np.ndarray) -> "QuantisedMatrix":
        scales = self.scales * np.asarray(factors, np.float32).reshape(-1, 1)
        return QuantisedMatrix(self.levels, scales, self.group, self.rounds_inputs)
