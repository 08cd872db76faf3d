"""A weight cut into bands of rows: the unit of work for a thread, small enough for its outputs to stay in L2."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sparsec.formats.format import Format
from sparsec.sparsity.matrix import Matrix

_ALIGNMENT = 64
_ROW_WORK = 8  # what a row costs with no weight in it, in multiplications
_PASS_WORK = 3  # to load and store a row's outputs for one tile of columns
_LEAST_SHARED_WORK = 4096  # less is not worth another thread's time


@dataclass(frozen=True)
class Bands:
    table: np.ndarray  # int64, a line for each band: first row, rows, then where in `data` each array starts
    data: np.ndarray  # bytes
    dtypes: tuple[str, ...]


def row_work(format: Format, matrix: Matrix) -> np.ndarray:
    rows, columns = matrix.shape
    if format.is_dense:
        return np.full(rows, _ROW_WORK + columns)
    lengths, tiles = np.diff(matrix.csr.indptr), format.tiles_of_row(columns)
    passes = -tiles * np.expm1(-lengths / tiles)  # the tiles in which a row is expected to have a weight
    return _ROW_WORK + lengths + (_PASS_WORK * passes).astype(np.int64)


def cut(work: np.ndarray, usual_rows: int, shares: int, multiple: int) -> list[int]:
    """The edges of bands of equal work. Where there is work enough, their number is a multiple of `shares`."""
    rows, done = len(work), np.concatenate([[0], np.cumsum(work)])
    count = math.ceil(rows / usual_rows)
    count = max(count, min(math.ceil(count / shares) * shares, int(done[-1]) // _LEAST_SHARED_WORK), 1)
    even = np.searchsorted(done, done[-1] * np.arange(1, count) / count)
    inner = np.unique((even + multiple // 2) // multiple * multiple)
    edges = [0, *(int(edge) for edge in inner if 0 < edge <= rows - multiple), rows]
    # Nearly empty rows weigh little, but their outputs must fit the cache too.
    step = math.ceil(2 * usual_rows / multiple) * multiple
    return [
        *(row for start, end in pairwise(edges) for row in range(start, max(end - multiple, start + 1), step)),
        rows,
    ]


def pack_bands(format: Format, matrix: Matrix, edges: Sequence[int]) -> Bands:
    packed = [format.pack(band) for band in format.in_bands(matrix, edges)]
    sizes = np.array([[math.ceil(array.nbytes / _ALIGNMENT) * _ALIGNMENT for array in band] for band in packed])
    offsets = (np.cumsum(sizes) - sizes.ravel()).reshape(sizes.shape)
    data = _aligned_zeros(int(sizes.sum()) + _ALIGNMENT)
    for band, places in zip(packed, offsets, strict=True):
        for array, place in zip(band, places, strict=True):
            data[place : place + array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    table = np.column_stack([edges[:-1], np.diff(edges), offsets]).astype(np.int64)
    return Bands(table, data, tuple(str(array.dtype) for array in packed[0]))


def _aligned_zeros(size: int) -> np.ndarray:
    """TVM takes such an array without a copy."""
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]
