"""How sparsec's own operators and constants sit in a Relax function.

An operator is a pure packed call that carries a Python record, its spec. TVM's passes treat it as opaque.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm_ffi.dataclasses import field, py_class

Spec = TypeVar("Spec")
Size: TypeAlias = int | tirx.Expr

VIEWS = ("reshape", "squeeze", "expand_dims", "flatten")  # the backend moves no data for these

_REQUIREMENTS = "sparsec.requirements"


class _Owner(np.ndarray):
    """tvm-ffi never releases what a field of a Python class was given, but it does release a tensor's array."""

    spec: object


@dataclass(frozen=True)
class _Wrapper:
    owner: weakref.ref[_Owner]


@py_class("sparsec.Spec", structural_eq="tree")
class _Boxed(tvm_ffi.Object):
    """TVM cannot hash a Python object, so it compares the address of a wrapper that each call has to itself."""

    address: int
    value: Any = field(structural_eq="ignore")


def call(spec: object, arguments: Sequence[relax.Expr], result: relax.Type) -> relax.Call:
    owner = np.zeros(1, np.uint8).view(_Owner)
    owner.spec = spec
    function, wrapper = relax.ExternFunc(f"sparsec.{type(spec).__name__}"), _Wrapper(weakref.ref(owner))
    attributes = {"spec": _Boxed(id(wrapper), wrapper), "owner": tvm_ffi.from_dlpack(owner)}
    return relax.Call("relax.call_pure_packed", [function, *arguments], attrs=attributes, ty_args=[result])


def spec_of(expr: relax.Expr | None, kind: type[Spec]) -> Spec | None:
    """The spec of a call made by `call`, if it is of the given kind."""
    if operator_name(expr) != "call_pure_packed":
        return None
    assert expr is not None
    if not isinstance(expr.attrs, tvm.ir.DictAttrs) or "spec" not in expr.attrs:
        return None
    spec = expr.attrs["spec"].value.owner().spec
    return spec if isinstance(spec, kind) else None


def arguments_of(operator: relax.Call) -> list[relax.Expr]:
    """The arguments that were given to `call`."""
    return list(operator.args)[1:]


def operator_name(expr: relax.Expr | None) -> str | None:
    """Such as "add" or "nn.softmax"."""
    if isinstance(expr, relax.Call) and isinstance(operator := expr.op, tvm.ir.Op):
        return operator.name.removeprefix("relax.")
    return None


def constant(array: np.ndarray) -> relax.Expr:
    """Keeps the dtype, which `relax.const` would narrow, and shares the array's memory where TVM allows."""
    array = np.asarray(array, order="C")
    if array.dtype.kind in "fiu" and array.size and array.flags.writeable and array.ctypes.data % 64 == 0:
        return relax._ffi_api.MakeTensorConst(tvm.runtime.from_dlpack(array), None, None)
    return relax._ffi_api.MakeTensorConst(tvm.runtime.tensor(array), None, None)


def number(value: float) -> relax.Expr:
    """An fp32 scalar."""
    return constant(np.array(value, np.float32))


def array_of(expr: relax.Expr | None) -> np.ndarray | None:
    """A constant's values, without a copy where numpy knows the dtype. Do not write to them."""
    if not isinstance(expr, tvm.ir.GenericConst):
        return None
    try:
        return np.from_dlpack(expr.value)
    except (BufferError, RuntimeError, TypeError):
        return expr.value.numpy()


def shape_of(tensor: relax.Expr) -> list[Size]:
    """Fixed dimensions are Python integers."""
    return [int(size) if isinstance(size, tirx.IntImm) else size for size in tensor.ty.shape.values]


def describe_size(size: tirx.Expr | None) -> int | str | None:
    """As a port shows it: a number, a name or neither."""
    if isinstance(size, tirx.IntImm):
        return int(size)
    return size.name if isinstance(size, tirx.Var) else None


def dtype_of(tensor: relax.Expr) -> str:
    return str(tensor.ty.dtype)


def with_requirements(function: relax.Function, requirements: Sequence[tuple[tirx.Expr, str]]) -> relax.Function:
    """Attach conditions on symbolic sizes, each with the message that `run` raises when it does not hold."""
    pairs = [*requirements_of(function), *requirements]
    return function.with_attr(_REQUIREMENTS, [list(pair) for pair in pairs])


def requirements_of(function: relax.Function) -> Iterator[tuple[tirx.Expr, str]]:
    if function.attrs is not None and _REQUIREMENTS in function.attrs:
        for condition, message in function.attrs[_REQUIREMENTS]:
            yield condition, str(message)
