"""Turn ONNX's dense and sparse tensors into checked, read-only arrays."""

import math

import numpy as np
import onnx
import scipy.sparse
from onnx import TensorProto, helper, numpy_helper

from sparsec.errors import ModelError
from sparsec.frontend.onnx.reading import limits
from sparsec.frontend.onnx.reading.storage import Storage
from sparsec.frontend.onnx.source import Constant

_MAX_EXPANDED_BYTES = 1 << 28


def dtype_of(what: str, element: int) -> np.dtype:
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(element))
    except KeyError:
        raise ModelError(f"{what} has the unknown element type {element}") from None


def dense(what: str, tensor: TensorProto, storage: Storage) -> np.ndarray:
    """The array may be a view of the file, at any alignment."""
    shape = tuple(tensor.dims)
    limits.check_shape(what, shape)
    dtype = dtype_of(what, tensor.data_type)
    bits = _bits(tensor.data_type, dtype)
    needed = -(-math.prod(shape) * bits // 8)
    raw = _raw_data(what, tensor, storage, needed)
    try:
        if raw is None:
            array = numpy_helper.to_array(tensor)
        elif bits % 8:
            array = numpy_helper.to_array(TensorProto(dims=shape, data_type=tensor.data_type, raw_data=bytes(raw)))
        else:
            array = np.frombuffer(raw, dtype).reshape(shape)
            if dtype == np.bool_:
                array = np.asarray(array.view(np.uint8) != 0)
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise ModelError(f"the data of {what} does not fit its type, {dtype}{list(shape)}: {error}") from error
    array.flags.writeable = False
    return array


def sparse(what: str, tensor: onnx.SparseTensorProto, storage: Storage) -> Constant:
    shape = tuple(tensor.dims)
    limits.check_shape(what, shape)
    if max(shape, default=0) > limits.MAX_SPARSE_DIMENSION:
        raise ModelError(
            f"{what} declares the shape {list(shape)}; the limit for a dimension of a sparse tensor is "
            f"{limits.MAX_SPARSE_DIMENSION:,}"
        )
    values = _part(f"the values of {what}", tensor.values, storage)
    if values.ndim != 1 or values.dtype == object:
        raise ModelError(f"the values of {what} must be a list of numbers, not {values.dtype}{list(values.shape)}")
    indices = np.zeros(0, np.int64)
    if len(values) and tensor.HasField("indices"):
        indices = _part(f"the indices of {what}", tensor.indices, storage)
    flat = _flat_indices(what, indices, len(values), shape)

    size = math.prod(shape)
    scipy_holds_type = values.dtype.kind in "biu" or values.dtype in (np.float32, np.float64)
    if size == 0 or not shape or (not scipy_holds_type and size * values.itemsize <= _MAX_EXPANDED_BYTES):
        expanded = np.zeros(size, values.dtype)
        expanded[flat] = values
        return expanded.reshape(shape)
    values = values.astype(values.dtype if scipy_holds_type else np.float32)
    return scipy.sparse.coo_array((values, np.unravel_index(flat, shape)), shape=shape)


def of_constant_node(what: str, attributes: dict[str, onnx.AttributeProto], storage: Storage) -> Constant:
    if len(attributes) != 1:
        raise ModelError(f"{what} must have exactly one value, and has {len(attributes)}")
    ((name, attribute),) = attributes.items()
    match name:
        case "value":
            return dense(what, attribute.t, storage)
        case "sparse_value":
            return sparse(what, attribute.sparse_tensor, storage)
        case "value_float":
            return np.array(attribute.f, np.float32)
        case "value_floats":
            return np.array(attribute.floats, np.float32)
        case "value_int":
            return np.array(attribute.i, np.int64)
        case "value_ints":
            return np.array(attribute.ints, np.int64)
        case "value_string":
            return np.array(attribute.s.decode(errors="replace"), object)
        case "value_strings":
            return np.array([text.decode(errors="replace") for text in attribute.strings], object)
    raise ModelError(f"{what} has the unknown attribute {name!r}")


def _bits(element: int, dtype: np.dtype) -> int:
    name = TensorProto.DataType.Name(element)
    for bits, prefixes in ((2, ("INT2", "UINT2")), (4, ("INT4", "UINT4", "FLOAT4")), (6, ("FLOAT6",))):
        if name.startswith(prefixes):
            return bits
    return dtype.itemsize * 8


def _raw_data(what: str, tensor: TensorProto, storage: Storage, needed: int) -> bytes | memoryview | None:
    def check(length: int) -> None:
        if length != needed:
            raise ModelError(f"{what} has {length:,} bytes of data, but its shape {tensor.dims} needs {needed:,}")

    if tensor.data_location != TensorProto.EXTERNAL:
        if not tensor.HasField("raw_data") or not (raw := tensor.raw_data):
            return None
        check(len(raw))
        return raw
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset, length = entries.get("location"), entries.get("offset") or "0", entries.get("length") or "0"
    if not location or not isinstance(location, str):
        raise ModelError(f"{what} is marked as external data, but names no file")
    if not all(isinstance(text, str) and text.isdecimal() and len(text) < 20 for text in (offset, length)):
        raise ModelError(f"{what} has the offset {offset!r} and length {length!r} in {location!r}")
    data = storage.slice(what, location, int(offset), needed)
    check(int(length) or needed)
    return data


def _part(what: str, tensor: TensorProto, storage: Storage) -> np.ndarray:
    """Writers of a sparse tensor with no entries often leave out the shape `[0]` too."""
    if not tensor.dims and not any(field.name.endswith("_data") and value for field, value in tensor.ListFields()):
        return np.zeros(0, dtype_of(what, tensor.data_type))
    return dense(what, tensor, storage)


def _flat_indices(what: str, indices: np.ndarray, count: int, shape: tuple[int, ...]) -> np.ndarray:
    if indices.dtype.kind not in "iu" or indices.shape not in ((count,), (count, len(shape))):
        raise ModelError(
            f"{what} has {count} values, so its indices must be integers of shape [{count}] or "
            f"[{count}, {len(shape)}], not {indices.dtype}{list(indices.shape)}"
        )
    bounds = shape if indices.ndim == 2 else (math.prod(shape),)
    coordinates = indices.astype(np.int64).reshape(count, len(bounds))
    outside = ((coordinates < 0) | (coordinates >= np.array(bounds, np.int64))).any(axis=1)
    if outside.any():
        raise ModelError(f"{what} has the index {indices[outside.argmax()]}, out of range for its shape {list(shape)}")
    flat = coordinates @ np.array([math.prod(bounds[axis + 1 :]) for axis in range(len(bounds))], np.int64)
    if (flat[1:] <= flat[:-1]).any() and len(np.unique(flat)) < count:
        raise ModelError(f"{what} gives two values for the same index")
    return flat
