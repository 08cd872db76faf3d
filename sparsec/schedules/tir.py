"""A small vocabulary for writing kernels as plain C-like TIR functions: pointers, registers and loops."""

import hashlib
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, Concatenate, ParamSpec, TypeAlias, cast

import tvm
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

Expr: TypeAlias = tirx.Expr
Index: TypeAlias = int | Expr
Given = ParamSpec("Given")

_UNBOUNDED = 1 << 40
_CALLEES = "sparsec.callees"  # the attribute in which a function carries all that it reaches

_building: ContextVar[dict[str, tirx.PrimFunc]] = ContextVar("callees")  # set only inside `function`


def index(value: Index) -> Expr:
    if isinstance(value, int):
        return tirx.IntImm("int64", value)
    return value if str(value.ty) == "int64" else value.astype("int64")


def lanes_of(value: Expr) -> int:
    return int(str(value.ty).partition("x")[2] or 1)


def splat(value: Expr | float, lanes: int, dtype: str = "float32") -> Expr:
    """The type is that of a plain number."""
    number = float if "float" in str(dtype) else int
    scalar = value if isinstance(value, tirx.Expr) else tirx.const(number(value), dtype)
    return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes)


def let(value: Any) -> Any:
    """Compute once, here."""
    if isinstance(value, int | tirx.IntImm):
        return value
    return Register(value).get() if _is_unsafe_to_bind(value) else T.Bind(value)


def _is_unsafe_to_bind(value: Expr) -> bool:
    """TVM fails on a Let in a bound value, and pastes the value into a loop's end, which reads a register anew."""
    nodes: list[Expr] = []
    tvm_ffi.structural_walk(value, ((tirx.Let, tvm.ir.TensorLoad), nodes.append))
    reads_counter = "float" not in str(value.ty) and any(_reads_register(node) for node in nodes)
    return reads_counter or any(isinstance(node, tirx.Let) for node in nodes)


def _reads_register(node: Expr) -> bool:
    if not isinstance(node, tvm.ir.TensorLoad) or node.source.scope() != "global":
        return False
    return isinstance(size := node.source.shape[0], tirx.IntImm) and size.value == 1


def ceil_div(value: Any, divisor: Index) -> Any:
    return divide(value + divisor - 1, divisor)


def divide(value: Any, divisor: Index) -> Any:
    """For values that are never negative, which spares the code that rounds down."""
    if isinstance(value, int) and isinstance(divisor, int):
        return value // divisor
    return tirx.truncdiv(index(value), index(divisor))


def remainder(value: Any, divisor: Index) -> Any:
    if isinstance(value, int) and isinstance(divisor, int):
        return value % divisor
    return tirx.truncmod(index(value), index(divisor))


def smaller(first: Index, second: Index) -> Any:
    if isinstance(first, int) and isinstance(second, int):
        return min(first, second)
    return tirx.min(index(first), index(second))


@dataclass(frozen=True)
class Pointer:
    """A place in a flat array. TVM tells LLVM that pointers of different arrays never overlap."""

    buffer: tirx.Buffer
    offset: Index = 0

    def __add__(self, offset: Index) -> "Pointer":
        return Pointer(self.buffer, self.offset + offset)

    def __getitem__(self, at: Index) -> Expr:
        return self.load(at, 1)

    def __setitem__(self, at: Index, value: Expr) -> None:
        """Stores as many lanes as the value has."""
        T.buffer_store(self.buffer, value, [self._span(at, lanes_of(value))])

    def load(self, at: Index, lanes: int) -> Expr:
        return tirx.BufferLoad(self.buffer, [self._span(at, lanes)])

    @property
    def address(self) -> Expr:
        return tirx.address_of(self[0])

    def _span(self, at: Index, lanes: int) -> Expr:
        start = index(self.offset + at)
        return start if lanes == 1 else tirx.Ramp(start, index(1), lanes)


class Register:
    """A mutable value. It is a one-element buffer, which LLVM keeps in a register unless its scope is "local"."""

    def __init__(self, value: Expr) -> None:
        self._buffer = T.alloc_buffer((1,), str(value.ty))
        self.set(value)

    def get(self) -> Expr:
        return tirx.BufferLoad(self._buffer, [0])

    def set(self, value: Expr) -> None:
        T.buffer_store(self._buffer, value, [0])

    def add(self, value: Index) -> None:
        self.set(self.get() + value)


def scratch(size: Index, dtype: str = "float32") -> Pointer:
    """Uninitialised memory of the calling thread, until the enclosing scope ends."""
    return Pointer(T.alloc_buffer((index(size),), dtype))


def view(pointer: Pointer, dtype: str | None = None) -> Pointer:
    """The same address, computed once and optionally retyped. It counts as a different array: only read it."""
    dtype = dtype or str(pointer.buffer.dtype)
    data = _address_variable("view", dtype)
    return _array_at(T.Bind(tirx.reinterpret(data.ty, pointer.address), var=data), dtype)


def anchored(pointer: Pointer) -> Pointer:
    """A view that LLVM must hold in one register. Intel cores split an FMA whose address has an index into two."""
    dtype, address = str(pointer.buffer.dtype), tirx.reinterpret("uint64", pointer.address).astype("int64")
    data = _address_variable("anchor", dtype)
    return _array_at(T.Bind(tirx.reinterpret(data.ty, (address & index(-4)).astype("uint64")), var=data), dtype)


@contextmanager
def loop(start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Expr]:
    """Like `range`."""
    first, end = (0, start) if stop is None else (start, stop)
    with T.serial(
        index(first), index(end), step=None if isinstance(step, int) and step == 1 else index(step)
    ) as variable:
        yield variable


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def either(condition: Expr, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
    with T.If(condition):
        with T.Then():
            then()
        with T.Else():
            otherwise()


@contextmanager
def parallel(tasks: Index) -> Iterator[Expr]:
    """Hand tasks to the module's threads. Each takes a contiguous share, then helps the others. Never nested."""
    count = let(index(tasks))
    T.evaluate(tirx.call_extern("int32", "sparsec_expect_tasks", count))
    with T.parallel(count) as task:
        yield task


def thread_count() -> Expr:
    return let(tirx.call_extern("int64", "sparsec_thread_count"))


def fail(message: str, value: Index) -> None:
    """Make the run raise `InputError` once this kernel returns. "{}" in the message stands for the value."""
    T.evaluate(tirx.call_extern("int32", "sparsec_fail", message, index(value)))


def prefetch(pointer: Pointer) -> None:
    """Start reading a cache line. The address need not be valid."""
    T.evaluate(tirx.call_intrin("void", "tirx.prefetch", pointer.address, 0, 3, 1))


def invoke(function: tirx.PrimFunc, *arguments: Pointer | Index) -> None:
    """Call another function made by `function`, which must be in the same module. It is never inlined."""
    _building.get().update(with_callees(function))
    values = [argument.address if isinstance(argument, Pointer) else index(argument) for argument in arguments]
    T.evaluate(tirx.call_extern("int32", symbol_of(function), *values))


def symbol_of(function: tirx.PrimFunc) -> str:
    return str(function.attrs["global_symbol"])


def with_callees(function: tirx.PrimFunc) -> dict[str, tirx.PrimFunc]:
    """The function and all that it invokes, directly or not, by symbol."""
    if _CALLEES not in function.attrs:
        return {symbol_of(function): function}
    functions = [function.without_attr(_CALLEES), *function.attrs[_CALLEES]]
    return {symbol_of(each): each for each in functions}


class Function:
    """Declare the arguments in order. `built` is set when the `with` block ends."""

    built: tirx.PrimFunc

    def pointer(self, name: str, dtype: str = "float32") -> Pointer:
        data = T.arg(name, _address_variable(name, dtype))
        return _array_at(data, dtype)

    def integer(self, name: str) -> Expr:
        return T.arg(name, tirx.Var(name, "int64"))

    def pointers(self, *names: str, dtype: str = "float32") -> list[Pointer]:
        return [self.pointer(name, dtype) for name in names]

    def integers(self, *names: str) -> list[Expr]:
        return [self.integer(name) for name in names]


@contextmanager
def function(family: str, key: object) -> Iterator[Function]:
    """Build `int32 family_<hash>(pointers and int64s)`. Functions whose keys print alike share their code."""
    declared = Function()
    digest = hashlib.sha256(repr(key).encode()).hexdigest()[:10]
    callees: dict[str, tirx.PrimFunc] = {}
    outer = _building.set(callees)
    try:
        with IRBuilder() as builder, T.prim_func(s_tir=True):
            T.func_ret(tvm.ir.PrimType("int32"))
            yield declared
    finally:
        _building.reset(outer)
    unnamed = builder.get()
    body = unnamed.body
    for name, value in (("device_id", 0), ("device_type", 1)):  # TVM asks for them to allocate scratch
        body = tirx.AttrStmt("default", name, tirx.const(value, "int32"), body)
    body = tirx.SeqStmt([body, tirx.Return(tirx.const(0, "int32"))])
    symbol = re.sub(r"\W", "_", family.replace(":", "of"))
    attributes = {"global_symbol": f"{symbol}_{digest}", "calling_conv": 0, "tirx.is_scheduled": True}
    declared.built = unnamed.with_body(body).with_attrs(
        attributes | ({_CALLEES: [*callees.values()]} if callees else {})
    )


def kernel(family: str) -> Callable[[Callable[Concatenate[Function, Given], None]], Callable[Given, tirx.PrimFunc]]:
    """Make a builder of `write(f, *arguments)`. The arguments are the key, and the family may name them in braces."""

    def builder(write: Callable[Concatenate[Function, Given], None]) -> Callable[Given, tirx.PrimFunc]:
        def build(*arguments: Any, **named: Any) -> tirx.PrimFunc:
            given = inspect.signature(write).bind(None, *arguments, **named).arguments
            with function(family.format(**given), (write.__module__, write.__name__, given)) as f:
                write(f, *arguments, **named)
            return f.built

        return cast(Callable[Given, tirx.PrimFunc], cache(build))

    return builder


def _address_variable(name: str, dtype: str) -> tirx.Var:
    return tirx.Var(name, tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global"))


def _array_at(data: tirx.Var, dtype: str) -> Pointer:
    buffer = tirx.decl_buffer((index(_UNBOUNDED),), dtype, data.name)
    T.add_to_parent(tirx.DeclBuffer(buffer, data=data))
    return Pointer(buffer)


def fingerprint(function: tirx.PrimFunc) -> str:
    """Equal only for equal functions, in any process. TVM's 64-bit structural hash is too weak to choose code by."""
    return tvm.ir.save_json(function)


def content_symbol(family: str, function: tirx.PrimFunc) -> str:
    """For a function that has no key to be known by. Equal ones get one symbol, and so share their code."""
    return f"{family}_{hashlib.sha256(fingerprint(function).encode()).hexdigest()[:10]}"
