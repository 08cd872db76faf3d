"""A scipy.sparse input, as the generated code reads it."""

from typing import Any

import numpy as np

from sparsec.errors import InputError
from sparsec.runtime.manifest import Port

_MOST = 2**31 - 1
_SLACK = np.zeros(16, np.int32)  # a kernel may read 64 bytes past the end


def as_sparse_input(port: Port, value: Any) -> tuple[np.ndarray, tuple[int, ...]]:
    """One int32 array, and the matrix's shape. The array is CSR: rows + 1 starts, the columns, then the fp32 values.

    Columns may be unsorted and repeated. The caller's matrix is never changed, and never made dense.
    """
    import scipy.sparse  # here, since a module with no sparse input runs without scipy

    matrix = value if scipy.sparse.issparse(value) else np.asarray(value)
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        got = f"{matrix.dtype} of shape {matrix.shape}"
        raise InputError(f"input {port.name!r} must be a two-dimensional matrix of real numbers; got {got}")
    if isinstance(matrix, np.ndarray):
        matrix = scipy.sparse.csr_array(matrix.astype(np.float32, copy=False))
    if max(*matrix.shape, matrix.nnz) > _MOST:
        raise InputError(f"input {port.name!r} has more than {_MOST} rows, columns or entries")
    try:
        csr = _checked(matrix).tocsr()
        if csr is not matrix:
            _checked(csr)
    except ValueError as error:
        raise InputError(f"input {port.name!r} is not a valid sparse matrix: {error}") from None
    count = csr.indptr[-1]
    values = csr.data[:count].astype(np.float32, copy=False).view(np.int32)
    return np.concatenate([csr.indptr, csr.indices[:count], values, _SLACK], dtype=np.int32), csr.shape


def _checked(matrix: Any) -> Any:
    """scipy trusts the indices, and its conversions crash on wrong ones."""
    if matrix.format == "coo":
        for places, size in zip(matrix.coords, matrix.shape, strict=True):
            _check_range(places, size)
    elif matrix.format in ("csr", "csc", "bsr"):
        lines, across = np.floor_divide(matrix.shape, getattr(matrix, "blocksize", 1))
        if matrix.format == "csc":
            lines, across = across, lines
        starts = matrix.indptr
        held = min(len(matrix.indices), len(matrix.data))
        if len(starts) != lines + 1 or starts[0] or starts[-1] > held or (starts[1:] < starts[:-1]).any():
            raise ValueError(f"its indptr must rise from 0 to at most {held} in {lines} steps")
        _check_range(matrix.indices[: starts[-1]], across)
    return matrix


def _check_range(places: np.ndarray, size: int) -> None:
    if len(places) and not (places.min() >= 0 and places.max() < size):
        wrong = places.min() if places.min() < 0 else places.max()
        raise ValueError(f"index {wrong} is out of range for a dimension of {size}")
