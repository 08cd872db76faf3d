"""Turn what a caller passes into arrays that kernels can read."""

import ctypes
import difflib
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from sparsec.errors import InputError, ModuleError
from sparsec.runtime.manifest import Port


@cache
def numpy_dtype(name: str) -> np.dtype:
    if name in np.sctypeDict:
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise ModuleError(f"this module has {name} inputs or outputs; install ml_dtypes to use them") from None
    return np.dtype(getattr(ml_dtypes, name))


def as_input(port: Port, value: object) -> np.ndarray:
    """No copy is made of a contiguous array of the right type. The host function checks the sizes."""
    dtype = numpy_dtype(port.dtype)
    array = value if type(value) is np.ndarray else _as_array(port, value)
    if array.dtype != dtype:
        array = convert(port, array, dtype, typed=hasattr(value, "dtype"))
    if array.ndim != len(port.shape):
        raise wrong_rank(port, array.shape)
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy(order="C")


def address(array: np.ndarray) -> int:
    """What numpy's C API calls PyArray_DATA. `array.ctypes.data` would be a tenth of a small model's call."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def wrong_rank(port: Port, shape: Sequence[int]) -> InputError:
    wanted = ", ".join("?" if size is None else str(size) for size in port.shape)
    return InputError(f"input {port.name!r} has shape {list(shape)}, but the model takes [{wanted}]")


def _as_array(port: Port, value: Any) -> np.ndarray:
    if hasattr(value, "tocsr"):
        raise InputError(f"input {port.name!r} is a sparse matrix; name it in sparse_inputs when compiling")
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return np.from_dlpack(value)
        return np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"input {port.name!r} cannot be read as an array in this machine's memory: {error}") from error


def convert(port: Port, array: np.ndarray, dtype: np.dtype, *, typed: bool = True) -> np.ndarray:
    """Floats may be rounded, but integers never change. Only a list, having no type, may go from one to the other."""
    given, wanted = _kind(array.dtype), _kind(dtype)
    if given is None or (typed and given != wanted):
        raise InputError(f"input {port.name!r} has type {array.dtype}, but the model takes {port.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
        if wanted == "integer" and (changed := converted != array).any():
            raise InputError(f"input {port.name!r} holds {array[changed][0]}, which does not fit its type, {dtype}")
    return converted


def _kind(dtype: np.dtype) -> str | None:
    if dtype.kind in "biu":
        return "integer"
    return "float" if "float" in dtype.name else None


def unknown_name(role: str, name: object, known: Iterable[str]) -> InputError:
    names = list(known)
    if near := difflib.get_close_matches(str(name), names, n=1):
        return InputError(f"the model has no {role} {name!r}; did you mean {near[0]!r}?")
    listed = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
    return InputError(f"the model has no {role} {name!r}; its {role}s are {listed or 'none'}")
