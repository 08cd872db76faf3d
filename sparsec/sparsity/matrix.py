"""A layer's weight, however the file stored it."""

from functools import cached_property

import numpy as np
import scipy.sparse


class Matrix:
    """An immutable [outputs, inputs] weight. One that arrives sparse is not expanded until `dense` is called."""

    def __init__(self, values: np.ndarray | scipy.sparse.sparray) -> None:
        self._values = values
        self.shape: tuple[int, int] = (int(values.shape[0]), int(values.shape[1]))

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @cached_property
    def nonzeros(self) -> int:
        """NaN counts as a non-zero, and -0.0 does not."""
        if isinstance(self._values, np.ndarray):
            return int(np.count_nonzero(self._values != 0))
        return int(self.csr.nnz)

    @property
    def sparsity(self) -> float:
        return 1 - self.nonzeros / self.size if self.size else 0.0

    @cached_property
    def csr(self) -> scipy.sparse.csr_array:
        """The non-zeros alone, as fp32, with sorted columns."""
        if not isinstance(self._values, np.ndarray):
            matrix = scipy.sparse.csr_array(self._values, dtype=np.float32, copy=True)
            matrix.sum_duplicates()
            matrix.eliminate_zeros()
            return matrix
        if self._values.flags.f_contiguous and not self._values.flags.c_contiguous:
            return _compress(self._values.T).T.tocsr()
        return _compress(self._values)

    @property
    def values(self) -> np.ndarray:
        """All that are not zero, with the zeros or without, whichever is cheaper."""
        return self.csr.data if self.sparsity > 0.5 else self.dense()

    @property
    def used_rows(self) -> np.ndarray:
        full = 0 < self.nonzeros == self.size
        return np.ones(self.shape[0], bool) if full else np.diff(self.csr.indptr) > 0

    @property
    def used_columns(self) -> np.ndarray:
        full = 0 < self.nonzeros == self.size
        return np.ones(self.shape[1], bool) if full else np.bincount(self.csr.indices, minlength=self.shape[1]) > 0

    @cached_property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self._values if isinstance(self._values, np.ndarray) else self.csr.data).all())

    def sample(self, rows: int) -> "Matrix":
        """At most so many rows, evenly spaced."""
        return self.part(slice(None, None, max(-(-self.shape[0] // rows), 1)))

    def part(self, rows: np.ndarray | slice = slice(None), columns: np.ndarray | slice = slice(None)) -> "Matrix":
        return Matrix((self.dense() if self.sparsity < 0.5 else self.csr)[rows][:, columns])

    def dense(self) -> np.ndarray:
        """The values as fp32, in any memory order. Do not write to them."""
        if isinstance(self._values, np.ndarray):
            return self._values.astype(np.float32, copy=False)
        return self.csr.toarray()

    def dense_rows(self, rows: slice) -> np.ndarray:
        is_array = isinstance(self._values, np.ndarray)
        return self._values[rows].astype(np.float32, copy=False) if is_array else self.csr[rows].toarray()

    def scaled(self, factors: np.ndarray) -> "Matrix":
        """A copy with each row multiplied by its factor."""
        column = np.asarray(factors, np.float32).reshape(-1, 1)
        if isinstance(self._values, np.ndarray):
            return Matrix(self.dense() * column)
        return Matrix(self.csr.multiply(column))


def _compress(values: np.ndarray) -> scipy.sparse.csr_array:
    """Several times faster than scipy's own conversion, which goes through coordinates."""
    rows, columns = values.shape
    flat = np.flatnonzero(values != 0)
    index = np.int32 if values.size < 2**31 else np.int64
    starts = np.searchsorted(flat, np.arange(rows + 1) * columns).astype(index)
    data = values.reshape(-1)[flat].astype(np.float32, copy=False)
    return scipy.sparse.csr_array((data, flat.astype(index) % max(columns, 1), starts), shape=values.shape)
