"""Element-wise operations on constants and on vectors of sizes, done when compiling."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse
import scipy.special
from tvm import tirx

from sparsec.errors import ModelError
from sparsec.frontend.onnx import sizes
from sparsec.frontend.onnx.sizes import Facts, choose
from sparsec.frontend.onnx.values import (
    HALVES,
    LARGEST_FOLDED,
    Value,
    compact,
    dense,
    dtype_of,
    is_constant,
    is_sparse,
    sizes_in,
    symbolic,
)
from sparsec.ir import Size

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_AS_IN_NUMPY = (
    *_COMPARISONS,
    *("add", "subtract", "multiply", "power", "maximum", "minimum", "where", "negative", "abs", "sign", "square"),
    *("sqrt", "exp", "log", "floor", "ceil", "sin", "cos", "tan", "sinh", "cosh", "tanh", "isnan", "isinf"),
    *("asin", "acos", "atan", "asinh", "acosh", "atanh", "logical_and", "logical_or", "logical_xor", "logical_not"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"),
)


def _divide(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    if dividend.dtype.kind == "f":
        return dividend / divisor
    if not divisor.all():
        raise ModelError("divides an integer by zero")
    return (dividend - np.fmod(dividend, divisor)) // divisor


_ON_ARRAYS: dict[str, Callable[..., Any]] = {name: getattr(np, name) for name in _AS_IN_NUMPY} | {
    "divide": _divide,
    "mod": np.fmod,
    "floor_mod": np.mod,
    "erf": scipy.special.erf,
    "sigmoid": scipy.special.expit,
    "nn.relu": lambda array: np.maximum(array, 0),
}


def _test(compare: Callable[[Size, Size], Any]) -> Callable[[Size, Size], Size]:
    return lambda first, second: choose(compare(first, second), 1, 0)


_ON_SIZES: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "maximum": sizes.most,
    "minimum": sizes.least,
    "abs": lambda size: choose(size < 0, -size, size),
    "floor": lambda size: size,
    "ceil": lambda size: size,
    "equal": _test(sizes.equal),
    "not_equal": _test(sizes.unequal),
    "less": _test(operator.lt),
    "less_equal": _test(operator.le),
    "greater": _test(operator.gt),
    "greater_equal": _test(operator.ge),
    "logical_and": sizes.least,
    "logical_or": sizes.most,
    "logical_not": lambda flag: 1 - flag,
    "where": lambda flag, then, otherwise: choose(sizes.unequal(flag, 0), then, otherwise),
}


def fold(name: str, operands: Sequence[Value], facts: Facts) -> Value | None:
    """The result of the `relax.op` of this name, or None if it is to be computed when running."""
    if not all(map(is_constant, operands)):
        return _fold_sizes(name, operands, facts)
    if name not in _ON_ARRAYS:
        return None
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    with np.errstate(all="ignore"):
        if any(map(is_sparse, operands)) and (result := _fold_sparse(name, operands, shape)) is not None:
            return result
        arrays = [compact(dense(operand)) for operand in operands]
        count = math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
        if count > max(LARGEST_FOLDED, *(array.size for array in arrays)):
            return None
        result = np.asarray(_ON_ARRAYS[name](*arrays))
    return result if result.shape == shape else np.broadcast_to(result, shape)


def cast(constant: Value, dtype: str) -> Value:
    """A half-precision array stays as it is until its values are needed, since it counts as float32 already."""
    if dtype in (str(constant.dtype), dtype_of(constant)):
        return constant
    if is_sparse(constant):
        data = cast(constant.data, dtype)
        return _with_data(constant, dense(data) if dtype in HALVES else data)
    with np.errstate(all="ignore"):
        converted = compact(constant).astype(dtype)
    return converted if converted.shape == constant.shape else np.broadcast_to(converted, constant.shape)


def _fold_sparse(name: str, operands: Sequence[Value], shape: tuple[int, ...]) -> Value | None:
    """The operations that keep a zero a zero."""
    if name in ("negative", "abs"):
        return _with_data(operands[0], _ON_ARRAYS[name](operands[0].data))
    if name not in ("multiply", "divide"):
        return None
    sparse, other = operands if is_sparse(operands[0]) or name == "divide" else operands[::-1]
    if not is_sparse(sparse) or sparse.shape != shape:
        return None
    if is_sparse(other) and other.shape == shape and name == "multiply":
        rows = (shape[0], -1)
        return sparse.reshape(rows).tocsr().multiply(other.reshape(rows).tocsr()).tocoo().reshape(shape)
    factors = compact(dense(other))
    if not np.isfinite(factors).all() or (name == "divide" and not factors.all()):
        return None
    return _with_data(sparse, _ON_ARRAYS[name](sparse.data, np.broadcast_to(factors, shape)[sparse.coords]))


def _with_data(sparse: Value, data: np.ndarray) -> Value:
    return scipy.sparse.coo_array((data, sparse.coords), shape=sparse.shape)


def _fold_sizes(name: str, operands: Sequence[Value], facts: Facts) -> Value | None:
    arrays = [array for operand in operands if (array := sizes_in(operand)) is not None]
    if len(arrays) < len(operands):
        return None
    dtype = "bool" if name in _COMPARISONS else dtype_of(operands[-1])
    function = _ON_SIZES.get(name)
    if name in ("divide", "mod", "floor_mod") and "int" in dtype:
        if any(sizes.same(divisor, 0) for divisor in arrays[1].flat):
            raise ModelError("divides an integer by zero")
        function = lambda dividend, divisor: _divide_sizes(name, dividend, divisor, facts)  # noqa: E731
    if function is None:
        return None
    arrays = list(np.broadcast_arrays(*arrays))
    entries = zip(*(array.flat for array in arrays), strict=True)
    return symbolic([facts.simplify(function(*entry)) for entry in entries], arrays[0].shape, dtype)


def _divide_sizes(name: str, dividend: Size, divisor: Size, facts: Facts) -> Size:
    if not isinstance(divisor, int):
        facts.require(sizes.unequal(divisor, 0), f"{sizes.spell(divisor)} not to be 0, as it divides by it")
    first, second = sizes.expression(dividend), sizes.expression(divisor)
    if name == "floor_mod" or min(facts.bounds(dividend)[0], facts.bounds(divisor)[0]) >= 0:
        return first // second if name == "divide" else first % second
    return tirx.truncdiv(first, second) if name == "divide" else tirx.truncmod(first, second)
