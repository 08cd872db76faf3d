"""Intel MKL's sparse product on one thread, from `pip install mkl`."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import scipy.sparse

_PLAIN, _GENERAL, _ROW_MAJOR, _EXPECTED_CALLS = 10, 20, 101, 100_000


class _Description(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("type", "mode", "diagonal")]


@cache
def library() -> ctypes.CDLL | None:
    os.environ["MKL_THREADING_LAYER"] = "SEQUENTIAL"
    path = next(Path(sys.prefix, "lib").glob("libmkl_rt.so*"), None)
    return path and ctypes.CDLL(str(path))


def product(weight: scipy.sparse.csr_array, x: np.ndarray) -> Callable[[], np.ndarray]:
    """`weight @ x`, after MKL has been told the call's shape and has optimised the matrix for it."""
    mkl, handle, general = library(), ctypes.c_void_p(), _Description(_GENERAL, 0, 0)
    (rows, columns), width = weight.shape, x.shape[1]
    arrays = [*(part.astype(np.int32) for part in (weight.indptr[:-1], weight.indptr[1:], weight.indices)), weight.data]
    source, result = _aligned(x), _aligned(np.zeros((rows, width), np.float32))
    _check(mkl.mkl_sparse_s_create_csr(ctypes.byref(handle), 0, rows, columns, *(array.ctypes for array in arrays)))
    _check(mkl.mkl_sparse_set_mm_hint(handle, _PLAIN, general, _ROW_MAJOR, width, _EXPECTED_CALLS))
    _check(mkl.mkl_sparse_optimize(handle))
    one, zero = ctypes.c_float(1), ctypes.c_float(0)
    arguments = (_PLAIN, one, handle, general, _ROW_MAJOR, source.ctypes, width, width, zero, result.ctypes, width)

    def multiply(_kept_alive: object = arrays) -> np.ndarray:
        _check(mkl.mkl_sparse_s_mm(*arguments))
        return result

    return multiply


def _aligned(array: np.ndarray) -> np.ndarray:
    memory = np.empty(array.nbytes + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"MKL's sparse routine failed with status {status}")
