"""What an ONNX value is while the model is imported: a constant, a vector of sizes or a Relax tensor."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import scipy.sparse
from tvm import relax

from sparsec import ir
from sparsec.errors import UnsupportedError
from sparsec.ir import Size

if TYPE_CHECKING:
    from sparsec.frontend.onnx.graph import Graph

HALVES = ("float16", "bfloat16")  # held as float32 inside the graph
DTYPES = ("bool", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))
LONGEST_SYMBOLIC = 64
LARGEST_FOLDED = 1 << 24  # elements that folding may make out of smaller constants
_LARGEST_EXPANDED = 2 << 30  # bytes


@dataclass(frozen=True, eq=False)
class Symbolic:
    """A small tensor of whole numbers that follow from the inputs' shapes. A bool is 0 or 1."""

    sizes: np.ndarray  # of objects, each a Size
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes.shape


class Deferred(ABC):
    """A value that some operators understand as it is, such as a quantised weight. The others get `resolve`'s."""

    @abstractmethod
    def resolve(self, graph: "Graph") -> "Value": ...


@dataclass(frozen=True, eq=False)
class TensorList:
    """An ONNX sequence, whose length is known when compiling."""

    items: tuple["Value", ...]


# np.ndarray | scipy.sparse.coo_array | Symbolic | relax.Expr | Deferred | TensorList. TVM and scipy have no types.
Value = Any


def is_sparse(value: Value) -> bool:
    return isinstance(value, scipy.sparse.sparray)


def is_constant(value: Value) -> bool:
    return isinstance(value, np.ndarray | scipy.sparse.sparray)


def shape_of(value: Value) -> list[Size]:
    if isinstance(value, TensorList):
        raise UnsupportedError("is given a sequence where it takes a tensor")
    return ir.shape_of(value) if isinstance(value, relax.Expr) else [int(size) for size in value.shape]


def dtype_of(value: Value) -> str:
    """The type that the value has inside the graph."""
    return held(ir.dtype_of(value) if isinstance(value, relax.Expr) else str(value.dtype))


def held(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def dtype_named(element_type: int) -> str:
    return str(onnx.helper.tensor_dtype_to_np_dtype(element_type))


def is_float(value: Value) -> bool:
    return dtype_of(value).startswith("float")


def dense(constant: Value) -> np.ndarray:
    """A constant as an array of the type that it has inside the graph."""
    if is_sparse(constant):
        if math.prod(constant.shape) * constant.dtype.itemsize > _LARGEST_EXPANDED:
            raise UnsupportedError(
                f"would expand a sparse constant of shape {list(constant.shape)} to over "
                f"{_LARGEST_EXPANDED >> 30} GiB. One this large can only be the weight of MatMul, Gemm or Conv"
            )
        constant = constant.toarray()
    if str(constant.dtype) in HALVES:
        return np.broadcast_to(compact(constant).astype(np.float32), constant.shape)
    return constant


def compact(array: np.ndarray) -> np.ndarray:
    """The array without the repeats of a broadcast view."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in array.strides)]


def symbolic(sizes: Iterable[Size], shape: Iterable[int] | None = None, dtype: str = "int64") -> Value:
    """A constant if every size is fixed."""
    entries = list(sizes)
    shape = (len(entries),) if shape is None else tuple(shape)
    if all(isinstance(entry, int) for entry in entries):
        return np.array(entries, np.int64).astype(dtype).reshape(shape)
    array = np.empty(len(entries), object)
    for position, entry in enumerate(entries):
        array[position] = entry
    return Symbolic(array.reshape(shape), dtype)


def sizes_in(value: Value) -> np.ndarray | None:
    """The entries as an array of Size, if the value is small and they are whole numbers known without running."""
    if isinstance(value, Symbolic):
        return value.sizes
    if not isinstance(value, np.ndarray) or value.size > LONGEST_SYMBOLIC:
        return None
    array = dense(value)
    if array.dtype.kind not in "biu" and not np.all((np.abs(array) < 2**24) & (array == np.round(array))):
        return None
    return array.astype(np.int64).astype(object)
