"""Where the zeros of one matrix are."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from sparsec.sparsity.matrix import Matrix

# (outputs, inputs)
BLOCK_SHAPES = ((2, 1), (4, 1), (8, 1), (16, 1), (1, 4), (2, 2), (4, 4), (8, 8))
GROUP_SIZES = (4, 8, 16)
_FULL_ENOUGH = 0.9
_SAMPLED_NONZEROS = 1 << 15


@dataclass(frozen=True)
class Pattern:
    rows: int
    columns: int
    nonzeros: int
    longest_row: int
    row_spread: float  # standard deviation of the row lengths over their mean
    empty_rows: int
    empty_columns: int
    block_fill: Mapping[tuple[int, int], float]  # non-zeros per slot, among blocks that hold any
    fullest_group: Mapping[int, int]  # by size, the most non-zeros in any group of that many inputs of a row

    @property
    def sparsity(self) -> float:
        size = self.rows * self.columns
        return 1 - self.nonzeros / size if size else 0.0

    @property
    def n_of_m(self) -> tuple[int, int] | None:
        """No group of m inputs has more than n non-zeros, and most have n."""
        limits = ((n, m) for m, n in self.fullest_group.items() if 0 < n < min(m, self.columns))
        return next(((n, m) for n, m in limits if 1 - self.sparsity >= _FULL_ENOUGH * n / m), None)

    @property
    def live_density(self) -> float:
        """The share of non-zeros, leaving out the rows and columns that are empty."""
        return self.nonzeros / max((self.rows - self.empty_rows) * (self.columns - self.empty_columns), 1)

    @property
    def kind(self) -> str:
        """The structure in a word or two: "dense", "channel", "block 4x4", "2:4", "unstructured" or "empty"."""
        if not self.nonzeros:
            return "empty"
        if self.sparsity < 1 - _FULL_ENOUGH:
            return "dense"
        if self.live_density >= _FULL_ENOUGH:
            return "channel"
        if block := self._largest_full_block():
            return "block {}x{}".format(*block)
        return "{}:{}".format(*self.n_of_m) if self.n_of_m else "unstructured"

    @property
    def grain(self) -> tuple[int, int]:
        """The rows and columns of its blocks or groups."""
        if not 0 < self.live_density < _FULL_ENOUGH:
            return 1, 1
        return self._largest_full_block() or (1, self.n_of_m[1] if self.n_of_m else 1)

    def _largest_full_block(self) -> tuple[int, int] | None:
        full = [shape for shape, fill in self.block_fill.items() if 1 - fill <= self.sparsity * (1 - _FULL_ENOUGH)]
        return max(full, key=lambda shape: shape[0] * shape[1], default=None)


def find_pattern(matrix: Matrix) -> Pattern:
    rows, columns = matrix.shape
    if matrix.nonzeros == matrix.size:
        groups = {size: min(size, columns) for size in GROUP_SIZES}
        return Pattern(rows, columns, matrix.size, columns, 0.0, 0, 0, dict.fromkeys(BLOCK_SHAPES, 1.0), groups)
    csr = matrix.csr
    lengths = np.diff(csr.indptr)
    sample = _sample_bands(csr)
    return Pattern(
        rows=rows,
        columns=columns,
        nonzeros=matrix.nonzeros,
        longest_row=int(lengths.max()),
        row_spread=float(lengths.std() / lengths.mean()) if csr.nnz else 0.0,
        empty_rows=int(np.count_nonzero(lengths == 0)),
        empty_columns=int(np.count_nonzero(~matrix.used_columns)),
        block_fill={shape: _block_fill(sample, shape) for shape in BLOCK_SHAPES},
        fullest_group={size: _fullest_group(csr, sample, size) for size in GROUP_SIZES},
    )


def _sample_bands(csr: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    """Evenly spaced bands of rows, each as tall as the tallest block: block fill needs no more."""
    height = max(rows for rows, _ in BLOCK_SHAPES)
    step = csr.nnz // _SAMPLED_NONZEROS
    if step < 2:
        return csr
    used = np.flatnonzero(np.add.reduceat(np.diff(csr.indptr), np.arange(0, csr.shape[0], height)))
    rows = (used[:: min(step, max(len(used) // 4, 1)), None] * height + np.arange(height)).ravel()
    return csr[rows[rows < csr.shape[0]]]


def _block_keys(csr: scipy.sparse.csr_array, shape: tuple[int, int]) -> np.ndarray:
    """For each non-zero, the number of its block."""
    rows = np.repeat(np.arange(csr.shape[0], dtype=np.int64) // shape[0], np.diff(csr.indptr))
    return rows * csr.shape[1] + csr.indices // shape[1]


def _block_fill(csr: scipy.sparse.csr_array, shape: tuple[int, int]) -> float:
    if not csr.nnz:
        return 1.0
    blocks = 1 + np.count_nonzero(np.diff(np.sort(_block_keys(csr, shape))))
    return float(csr.nnz / (blocks * shape[0] * shape[1]))


def _fullest_group(csr: scipy.sparse.csr_array, sample: scipy.sparse.csr_array, size: int) -> int:
    def fullest(matrix: scipy.sparse.csr_array) -> int:
        keys = _block_keys(matrix, (1, size))
        return int(np.diff(np.flatnonzero(np.diff(keys, prepend=-1, append=-1))).max(initial=0))

    return size if fullest(sample) == size else fullest(csr)
