"""Turn the memory that kernels wrote into arrays that the caller owns."""

import ctypes
import weakref
from math import prod
from typing import Any

import numpy as np

from sparsec.runtime.library import Library

_RECYCLED_FROM = 64 << 10  # bytes; malloc itself reuses smaller blocks

_free = ctypes.PyDLL(None).free
_free.argtypes, _free.restype = [ctypes.c_void_p], None


class _Allocation:
    """Memory from the library's malloc, freed when the last array that views it goes."""

    __slots__ = ("__array_interface__",)

    def __init__(self, address: int, shape: tuple[int, ...], typestr: str) -> None:
        self.__array_interface__: Any = {"data": (address, False), "shape": shape, "typestr": typestr, "version": 3}

    def __del__(self, free: Any = _free) -> None:  # the module's globals may be gone when the interpreter exits
        free(self.__array_interface__["data"][0])


class _LargeAllocation(_Allocation):
    """Goes back to the library, if that is still open, for the same output of a later call."""

    __slots__ = ("_library", "_position")

    def __init__(self, library: Library, position: int, *array: Any) -> None:
        super().__init__(*array)
        self._library, self._position = weakref.ref(library), position

    def __del__(self, free: Any = _free) -> None:
        if library := self._library():
            library.exports.sparsec_module_recycle(library.handle, self._position, self.__array_interface__["data"][0])
        else:
            super().__del__(free)


def as_output(library: Library, position: int, address: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    native = dtype.isbuiltin == 1
    array = address, shape, dtype.str if native else f"<u{dtype.itemsize}"
    large = prod(shape) * dtype.itemsize >= _RECYCLED_FROM
    output = np.asarray(_LargeAllocation(library, position, *array) if large else _Allocation(*array))
    return output if native else output.view(dtype)
