"""Tensors in a GPU's memory, exchanged through DLPack with no copy."""

import ctypes
import math
import weakref
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from sparsec.errors import InputError, ModuleError
from sparsec.runtime import tensors
from sparsec.runtime.library import Library
from sparsec.runtime.manifest import Port

_CUDA, _CUDA_MANAGED = 2, 13  # DLPack's device types
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}
_DEFAULT_STREAM = 1  # CUDA's legacy default stream, which the module's own streams wait for

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


@dataclass(frozen=True)
class Borrowed:
    address: int
    shape: tuple[int, ...]
    capsule: object  # never marked as used, so dropping it hands the tensor back


def as_input(library: Library, port: Port, value: Any) -> Borrowed | None:
    """None for a value in the host's memory."""
    try:
        if not hasattr(value, "__dlpack_device__") or value.__dlpack_device__()[0] not in (_CUDA, _CUDA_MANAGED):
            return None
        capsule = value.__dlpack__(stream=_DEFAULT_STREAM)
        tensor = _DLTensor.from_address(_pointer_in(capsule, b"dltensor"))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"input {port.name!r} cannot be shared through DLPack: {error}") from error
    if tensor.device_id != 0:
        raise InputError(
            f"input {port.name!r} is on GPU {tensor.device_id}, and a module runs on GPU 0; "
            "choose the GPU with CUDA_VISIBLE_DEVICES"
        )
    kind = _KINDS.get(tensor.code, "unknown")
    dtype = kind if kind == "bool" else f"{kind}{tensor.bits}"
    if dtype != port.dtype or tensor.lanes != 1:
        raise InputError(f"input {port.name!r} has type {dtype}, but the model takes {port.dtype}")
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    if len(shape) != len(port.shape):
        raise tensors.wrong_rank(port, shape)
    strided = (axis for axis, size in enumerate(shape) if size > 1 and tensor.strides and math.prod(shape))
    if any(tensor.strides[axis] != math.prod(shape[axis + 1 :]) for axis in strided):
        raise InputError(f"input {port.name!r} is on the GPU and is not contiguous; pass a contiguous copy")
    return Borrowed(tensor.data + tensor.byte_offset, shape, capsule)


class DeviceArray:
    """An output on the GPU. `torch.from_dlpack` and `cupy.from_dlpack` share it; `numpy.asarray` copies it."""

    def __init__(self, library: Library, address: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self._library, self._address = library, address
        self._streams: set[int] = set()  # on which others may read it
        weakref.finalize(self, _release, library, address, self._streams).atexit = False

    def __repr__(self) -> str:
        return f"<sparsec.DeviceArray {self.dtype}{list(self.shape)}>"

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, 0

    def __dlpack__(
        self, *, stream: int | None = None, max_version: object = None, dl_device: Any = None, copy: bool | None = None
    ) -> object:
        """The values are complete, so no stream has to wait. numpy makes the capsule, and never reads the memory."""
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a DeviceArray can only be shared on its GPU; numpy.asarray copies it to the host")
        brain = self.dtype.name == "bfloat16"
        if self.dtype.isbuiltin != 1 and not brain:
            raise BufferError(f"{self.dtype} cannot be shared through DLPack")
        layout = {"data": (self._address, False), "shape": self.shape, "typestr": "<u2" if brain else self.dtype.str}
        capsule = np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3}, owner=self)).__dlpack__()
        tensor = _DLTensor.from_address(_pointer_in(capsule, b"dltensor"))
        tensor.device_type = _CUDA
        if brain:
            tensor.code = next(code for code, kind in _KINDS.items() if kind == "bfloat")
        self._streams.add(stream or _DEFAULT_STREAM)
        return capsule

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a DeviceArray cannot reach the host without a copy")
        host = np.empty(self.shape, self.dtype)
        words = (self._library.handle, host.ctypes.data, self._address, host.nbytes)
        if host.size and (error := self._library.exports.sparsec_module_fetch(*map(ctypes.c_void_p, words))):
            raise ModuleError(f"cannot copy an output from the GPU: the driver gave error {error}")
        return host if dtype is None else host.astype(dtype, copy=False)


as_output = DeviceArray


def grown_cache(library: Library, old: Any, room: int, kept: int) -> tuple[DeviceArray, int]:
    """With its address. It is [1, heads, room, size], and begins with the first `kept` tokens of the old one."""
    (_, heads, old_room, size), grow = old.shape, library.exports.sparsec_module_grow_cache
    grow.restype, token = ctypes.c_void_p, size * old.dtype.itemsize
    words = library.handle, old._address if kept else 0, old_room * token, room * token, heads, kept * token
    if not (address := grow(*map(ctypes.c_void_p, words))):
        raise ModuleError(f"the GPU cannot give memory for a cache of {room} tokens; free some, or shorten the context")
    return DeviceArray(library, address, (1, heads, room, size), old.dtype), address


def _release(library: Library, address: int, streams: set[int]) -> None:
    output = ctypes.c_void_p(library.handle), ctypes.c_void_p(address)
    if release_after := getattr(library.exports, "sparsec_module_release_after", None):  # older modules lack it
        release_after(*output, (ctypes.c_int64 * len(streams))(*streams), ctypes.c_int64(len(streams)))
    else:
        library.exports.sparsec_module_release(*output)
