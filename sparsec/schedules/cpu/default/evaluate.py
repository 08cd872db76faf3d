"""Turn one element of a formula into scalar statements, with sparsec's arithmetic in place of TVM's.

Maxima pass NaN on, transcendental functions are polynomials that LLVM can vectorise, and a division by zero is an
error instead of a signal.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import tvm
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from sparsec.epilogues import functions
from sparsec.ir import Size
from sparsec.schedules import tir
from sparsec.schedules.cpu.default.formula import Tensor
from sparsec.schedules.tir import Expr, Index, Pointer

Variables: TypeAlias = dict[tirx.Var, Expr]

_POLYNOMIALS = {"exp": functions.exp, "erf": functions.erf, "tanh": functions.tanh, "sigmoid": functions.sigmoid}
# TVM lacks some of these, and approximates the others poorly.
_FROM_THE_C_LIBRARY = {
    "fmod",
    "erf",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
}
_FOLDING = {tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul}
_QUOTIENTS, _REMAINDERS = (tirx.Div, tirx.FloorDiv), (tirx.Mod, tirx.FloorMod)
_STORED_AS = {"bool": "uint8", "bfloat16": "uint16"}


def storage_type(dtype: str) -> str:
    return _STORED_AS.get(dtype, dtype)


def decode(value: Expr, dtype: str) -> Expr:
    """A bfloat16 is computed with as a float32."""
    if dtype == "bfloat16":
        return tirx.reinterpret("float32", value.astype("uint32") << tirx.const(16, "uint32"))
    return tirx.NE(value, tirx.const(0, "uint8")) if dtype == "bool" else value


def encode(value: Expr, dtype: str) -> Expr:
    if dtype != "bfloat16":
        return value.astype(storage_type(dtype))
    value = hold(value)
    bits = tirx.reinterpret("uint32", value)
    one, half, shift, nan = (tirx.const(number, "uint32") for number in (1, 0x7FFF, 16, 0x7FC0))
    return tirx.Select(tirx.isnan(value), nan, (bits + half + ((bits >> shift) & one)) >> shift).astype("uint16")


def hold(value: Expr) -> Expr:
    """Like `let`, but hidden from TVM's analyzer, which takes exponential time on chains of bound selects."""
    if isinstance(value, tirx.FloatImm | tirx.IntImm | tirx.Var):
        return value
    return tir.Register(value).get()


def unnest(expr: Expr) -> Expr:
    """Turn an expression's Lets into statements. TVM's analyzer fails on a Let inside a bound value."""

    def hoist(binding: tirx.Let) -> Expr:
        T.Bind(hold(unnest(binding.value)), var=binding.var)
        return unnest(binding.body)

    return tvm_ffi.structural_map(expr, (tirx.Let, hoist), order="pre")


def extreme(first: Expr, second: Expr, largest: bool) -> Expr:
    """The maximum or minimum, which is NaN if either is."""
    first, second = hold(first), hold(second)
    if isinstance(second, tirx.FloatImm) and second.value == second.value:
        first, second = second, first
    chosen = tirx.Select(first > second if largest else first < second, first, second)
    return chosen if isinstance(first, tirx.FloatImm) else tirx.Select(tirx.EQ(first, first), chosen, first)


@dataclass
class Evaluator:
    pointers: dict[Tensor, Pointer]
    parameters: Variables  # the kernel's stand-ins for the graph's size variables
    addresses: list[Expr] = field(default_factory=list)  # of every load
    coordinates: list[Expr] = field(default_factory=list)  # used for anything but addressing
    _known: dict[tuple[Tensor, tvm_ffi.StructuralKey], Expr] = field(default_factory=dict)

    def size(self, size: Size) -> Index:
        if isinstance(size, int):
            return size
        return replace(self, coordinates=[]).value(size, None, self.parameters)

    def offset(self, tensor: Tensor, indices: Sequence[Index]) -> Expr:
        total = tir.index(0)
        for size, position in zip(tensor.shape, indices, strict=True):
            total = total * tir.index(self.size(size)) + tir.index(position)
        return total

    def variables(self, tensor: Tensor, indices: Sequence[Index]) -> Variables:
        assert tensor.block
        sizes = {variable: tir.index(self.size(size)) for variable, size in tensor.sizes.items()}
        return sizes | {axis: tir.index(at) for axis, at in zip(tensor.block.axes, indices, strict=True)}

    def branch(self) -> "Evaluator":
        """For an inner scope, whose values must not be remembered outside it."""
        return replace(self, _known=dict(self._known))

    def element(self, tensor: Tensor, indices: Sequence[Expr]) -> Expr:
        if tensor in self.pointers:
            self.addresses.append(offset := self.offset(tensor, indices))
            return hold(decode(self.pointers[tensor][offset], tensor.dtype))
        key = tensor, tvm_ffi.StructuralKey(tvm_ffi.Array(indices))  # type: ignore[call-arg]  # its stub is wrong
        if key not in self._known:
            assert tensor.block
            self._known[key] = hold(self.value(tensor.block.value, tensor, self.variables(tensor, indices)))
        return self._known[key]

    def value(self, expr: Expr, owner: Tensor | None, variables: Variables) -> Expr:
        def inner(child: Expr) -> Expr:
            return self.value(child, owner, variables)

        if isinstance(expr, tirx.FloatImm) and str(expr.ty) == "bfloat16":
            return tirx.FloatImm("float32", expr.value)
        if isinstance(expr, tirx.IntImm | tirx.FloatImm | tvm.ir.StringImm):
            return expr
        if isinstance(expr, tirx.Var):
            self.coordinates.append(variables[expr])
            return variables[expr].astype(str(expr.ty))
        if isinstance(expr, tvm.ir.TensorLoad):
            assert owner
            addressing = replace(self, coordinates=[])
            indices = [tir.index(addressing.value(at, owner, variables)) for at in expr.indices]
            return self.element(owner.tensors[expr.source], indices)
        if isinstance(expr, tirx.Cast):
            return _cast(inner(expr.value), str(expr.ty))
        if isinstance(expr, tirx.Select):
            return tirx.Select(inner(expr.condition), inner(expr.true_value), inner(expr.false_value))
        if isinstance(expr, tirx.Let):
            return self.value(expr.body, owner, variables | {expr.var: hold(inner(expr.value))})
        if isinstance(expr, tirx.Not | tirx.BitwiseNot):
            return type(expr)(inner(expr.a))
        if isinstance(expr, tvm.ir.Call):
            if expr.op.name.endswith(".if_then_else"):
                return self._choose(expr, owner, variables)
            return _call(expr, [inner(argument) for argument in expr.args])
        loads = len(self.addresses)
        second = inner(expr.b)
        from_data = len(self.addresses) > loads or isinstance(expr.b, tvm.ir.TensorLoad)
        return _binary(type(expr), inner(expr.a), second, from_data)

    def _choose(self, expr: tvm.ir.Call, owner: Tensor | None, variables: Variables) -> Expr:
        """Evaluates one side only, since the other may load out of bounds."""
        condition, then, otherwise = expr.args
        if owner is None:
            return tirx.Select(*(self.value(argument, None, variables) for argument in expr.args))
        result = tir.Register(tirx.const(0, _computed_as(str(expr.ty))))

        def side(value: Expr) -> Callable[[], None]:
            return lambda: result.set(self.branch().value(value, owner, variables))

        tir.either(self.value(condition, owner, variables), side(then), side(otherwise))
        return hold(result.get())


def _computed_as(dtype: str) -> str:
    return "float32" if dtype == "bfloat16" else dtype


def _is_float(value: Expr) -> bool:
    return str(value.ty).startswith("float")


def _cast(value: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        return decode(encode(value.astype("float32"), dtype), dtype)
    if dtype == "bool" and _is_float(value):
        return tirx.Not(tirx.EQ(value, tirx.const(0, str(value.ty))))
    return value.astype(dtype)


def _call(call: tvm.ir.Call, arguments: list[Expr]) -> Expr:
    name = call.op.name.rpartition(".")[2]
    if name in _POLYNOMIALS and str(arguments[0].ty) == "float32":
        return unnest(_POLYNOMIALS[name](hold(arguments[0])))
    dtype = _computed_as(str(call.ty))
    if name in _FROM_THE_C_LIBRARY and dtype in ("float32", "float64"):
        return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *arguments)
    return tirx.call_intrin(dtype, call.op.name, *arguments)


def _binary(kind: type, first: Expr, second: Expr, from_data: bool) -> Expr:
    if _is_float(first):
        if kind in (tirx.Max, tirx.Min):
            return extreme(first, second, largest=kind is tirx.Max)
        return tirx.Not(tirx.EQ(first, second)) if kind is tirx.NE else kind(first, second)
    if str(first.ty) == "bool" and kind in (tirx.EQ, tirx.NE):  # TVM would compare them as floats
        return kind(first.astype("uint8"), second.astype("uint8"))
    if kind in _FOLDING:
        return _FOLDING[kind](first, second)
    if kind in _QUOTIENTS + _REMAINDERS and (from_data or (isinstance(second, tirx.IntImm) and second.value <= 0)):
        return _divide_integers(kind, hold(first), hold(second))
    return kind(first, second)


def _divide_integers(kind: type, dividend: Expr, divisor: Expr) -> Expr:
    """The processor traps on a zero, and on the lowest integer over -1."""
    dtype = str(divisor.ty)
    zero, one = tirx.const(0, dtype), tirx.const(1, dtype)
    with tir.when(tirx.EQ(divisor, zero)):
        tir.fail("the integer {} is divided by zero", dividend)
    negates = tirx.EQ(divisor, tirx.const(-1, dtype)) if dtype.startswith("int") else tirx.const(False, "bool")
    result = kind(dividend, hold(tirx.Select(tirx.Or(tirx.EQ(divisor, zero), negates), one, divisor)))
    return tirx.Select(negates, zero - dividend, result) if kind in _QUOTIENTS else result
