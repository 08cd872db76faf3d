"""Builds the Relax function. Its methods take any `Value`, and fold what is known when compiling."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import scipy.sparse
from tvm import relax, te, tirx

from sparsec import ir
from sparsec.errors import ModelError, UnsupportedError
from sparsec.frontend.onnx import folding
from sparsec.frontend.onnx.sizes import (
    USUAL,
    Case,
    Condition,
    Facts,
    any_of,
    choose,
    equal,
    expression,
    is_long,
    most,
    product,
    same,
    spell_shape,
)
from sparsec.frontend.onnx.values import (
    DTYPES,
    Deferred,
    Symbolic,
    Value,
    compact,
    dense,
    dtype_of,
    held,
    is_constant,
    is_sparse,
    shape_of,
    symbolic,
)
from sparsec.ir import Size
from sparsec.ops.sizes import Computed

_LARGEST_READ = 2**40  # leaves room for arithmetic on a size such as Slice's "to the end"


class Branch:
    block: relax.BindingBlock
    result: relax.Expr

    @property
    def expression(self) -> relax.SeqExpr:
        return relax.SeqExpr([self.block], self.result)


class Graph:
    def __init__(self, case: Case = USUAL) -> None:
        self.builder = relax.BlockBuilder()
        self.facts = Facts(case)
        self._merged: dict[tirx.Var, frozenset[str]] = {}  # the sizes that each one was broadcast from, by their keys
        self.node_name = "input"
        self._constants: dict[int, tuple[Value, relax.Expr]] = {}
        self._emitted: dict[object, tuple[Value, Any]] = {}  # valid only in the current branch

    def emit(self, expr: relax.Expr) -> relax.Expr:
        """The variable has the node's own name, which the errors of `run` quote."""
        if isinstance(expr := self.builder.normalize(expr), relax.Var):
            return expr
        variable = relax.Var(self.node_name, expr.ty)
        self.builder.emit_normalized(relax.VarBinding(variable, expr))
        return variable

    def compute(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Emit tensor expressions. `function` may use only the tensors and sizes that are passed to it."""
        return self.emit(self.builder.call_te(function, *arguments, primfunc_name_hint=name))

    def generate(self, name: str, shape: Sequence[Size], element: Callable[..., Any], *arguments: Any) -> relax.Expr:
        """A tensor whose entry at each index is `element(index, *arguments)`."""

        def describe(extents: Sequence[Size], *inner: Any) -> te.Tensor:
            return te.compute(extents, lambda *index: element(list(index), *inner), name)

        return self.compute(name, describe, [expression(size) for size in shape], *arguments)

    def map(self, name: str, function: Callable[..., tirx.Expr], *values: Value) -> relax.Expr:
        """An element-wise operation that Relax lacks."""
        tensors = self.broadcastable(values)
        shape = self.common_shape(tensors)

        def element(index: list[tirx.Expr], *inner: te.Tensor) -> tirx.Expr:
            return function(*(broadcast_entry(tensor, index) for tensor in inner))

        return self.generate(name, shape, element, *tensors)

    def resolve(self, value: Value) -> Value:
        while isinstance(value, Deferred):
            value = self._once(id(value), value, lambda deferred: deferred.resolve(self))
        return value

    def tensor(self, value: Value) -> relax.Expr:
        value = self.resolve(value)
        if isinstance(value, relax.Expr):
            return self.conform(value, self.shape(value))
        if isinstance(value, Symbolic):
            return self._once(id(value), value, self._materialise)
        shape = shape_of(value)
        if dtype_of(value) not in DTYPES:
            raise UnsupportedError(f"uses a tensor of type {value.dtype}, which sparsec cannot compute with")
        if id(value) not in self._constants:
            array = dense(value)
            self._constants[id(value)] = value, ir.constant(compact(array) if array.size > 1 << 16 else array)
        constant = self._constants[id(value)][1]
        return constant if shape_of(constant) == shape else self.emit(relax.op.broadcast_to(constant, shape))

    def shape(self, value: Value) -> list[Size]:
        return [self.facts.simplify(size) for size in shape_of(self.resolve(value))]

    def conform(self, tensor: relax.Expr, shape: Sequence[Size]) -> relax.Expr:
        """View a tensor with a shape that is known to hold as many elements."""
        current = ir.shape_of(tensor)
        if len(current) == len(shape) and all(map(same, current, shape)):
            return tensor
        if any(same(size, 0) for size in shape):  # Relax's reshape reads a 0 as "unchanged"
            return self.emit(relax.op.zeros(relax.ShapeExpr([expression(size) for size in shape]), dtype_of(tensor)))
        return self.emit(relax.op.reshape(tensor, relax.ShapeExpr([expression(size) for size in shape])))

    def expect(self, value: Value, shape: Sequence[Size], what: str) -> relax.Expr:
        """The value as a tensor, which must have this shape."""
        found = self.shape(value)
        need = f"{what} of shape {spell_shape(shape)}, but is given {spell_shape(found)}"
        self.facts.require(len(found) == len(shape), need)
        agreed = [self.facts.unify(one, other, need) for one, other in zip(found, shape, strict=True)]
        return self.conform(self.tensor(value), agreed)

    def reshape(self, value: Value, shape: Sequence[Size]) -> Value:
        """The caller has made sure that the number of elements stays the same."""
        value, shape = self.resolve(value), self.settle(shape)
        if isinstance(value, relax.Expr) or not all(isinstance(size, int) for size in shape):
            return self.conform(self.tensor(value), shape)
        if isinstance(value, Symbolic):
            return Symbolic(value.sizes.reshape(shape), value.dtype)
        return (value if shape else dense(value)).reshape(shape)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        value = self.resolve(value)
        if list(order) == sorted(order):
            return value
        if isinstance(value, Symbolic):
            return Symbolic(value.sizes.transpose(order), value.dtype)
        if is_sparse(value):
            coordinates = tuple(value.coords[axis] for axis in order)
            return scipy.sparse.coo_array((value.data, coordinates), shape=[value.shape[axis] for axis in order])
        if is_constant(value):
            return value.transpose(order)
        return self.emit(relax.op.permute_dims(self.tensor(value), list(order)))

    def cast(self, value: Value, dtype: str) -> Value:
        value = self.resolve(value)
        if is_constant(value):
            return folding.cast(value, dtype)
        if (dtype := held(dtype)) not in DTYPES:
            raise UnsupportedError(f"converts to {dtype}, which sparsec cannot compute with")
        if dtype == dtype_of(value):
            return value
        if isinstance(value, Symbolic) and dtype in ("int32", "int64", "float32", "float64"):
            return Symbolic(value.sizes, dtype)
        if isinstance(value, Symbolic) and dtype == "bool":
            return folding.fold("not_equal", [value, np.zeros((), value.dtype)], self.facts)
        if dtype == "bool":
            return self.apply("not_equal", value, 0)
        return self.emit(relax.op.astype(self.tensor(value), dtype))

    def apply(self, name: str, *operands: Value | float) -> Value:
        """The element-wise `relax.op` of this name, with broadcasting. A Python number takes the operands' type."""
        values = [self.resolve(operand) for operand in operands]
        typed = [value for value in values[name == "where" :] if not isinstance(value, int | float)]
        dtype = dtype_of(typed[0]) if typed else "float32"
        if any(dtype_of(value) != dtype for value in typed):
            raise ModelError(f"needs operands of one type, but is given {' and '.join(map(dtype_of, typed))}")
        values = [np.array(value, dtype) if isinstance(value, int | float) else value for value in values]
        if not any(isinstance(value, relax.Expr) for value in values):
            self.common_shape(values)
            if (folded := folding.fold(name, values, self.facts)) is not None:
                return folded
        family = relax.op.nn if name.startswith("nn.") else relax.op
        return self.emit(getattr(family, name.removeprefix("nn."))(*self.broadcastable(values)))

    def common_shape(self, values: Sequence[Value]) -> list[Size]:
        return self.broadcast_shapes([self.shape(value) for value in values])

    def broadcast_shapes(self, shapes: Sequence[Sequence[Size]]) -> list[Size]:
        """The usual program takes dynamic sizes that meet to be equal, unless they were measured."""
        result: list[Size] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                if same(result[axis], 1):
                    result[axis] = size
                elif not same(size, 1) and not same(size, result[axis]):
                    result[axis] = self._broadcast_sizes(result[axis], size, shapes)
        return self.settle(result)

    def broadcastable(self, values: Sequence[Value]) -> list[relax.Expr]:
        """Tensors whose shapes Relax can broadcast together."""
        if len(values) == 1:
            return [self.tensor(values[0])]
        shape = self.common_shape(values)
        return [self.stretch(value, shape) for value in values]

    def stretch(self, value: Value, shape: Sequence[Size]) -> relax.Expr:
        """A tensor each of whose dimensions is 1 or that of the shape, which came from `broadcast_shapes`."""
        tensor = self.tensor(value)
        own = ir.shape_of(tensor)
        pairs = list(zip(own, shape[len(shape) - len(own) :], strict=True))
        target = [
            1 if self.facts.bounds(size)[1] == 1 and not same(size, to) and not self._is_flexible(size) else to
            for size, to in pairs
        ]
        if not any(self._is_flexible(size) and not same(size, to) for size, to in pairs):
            return self.conform(tensor, target)

        def element(index: list[tirx.Expr], source: te.Tensor) -> tirx.Expr:
            return source(*(tirx.min(at, size - 1) for at, size in zip(index, source.shape, strict=True)))

        return self.generate("stretch", target, element, tensor)

    def broadcast_to(self, value: Value, shape: Sequence[Size]) -> Value:
        """Broadcasts both ways, as Expand does."""
        value = self.resolve(value)
        shape = self.broadcast_shapes([self.shape(value), shape])
        if not isinstance(value, relax.Expr) and all(isinstance(size, int) for size in shape):
            if is_constant(value):
                return value if list(value.shape) == shape else np.broadcast_to(dense(value), shape)
            if math.prod(shape) == value.sizes.size:
                return self.reshape(value, shape)
        tensor = self.stretch(value, shape)
        own = ir.shape_of(tensor)
        if all(map(same, [1] * (len(shape) - len(own)) + own, shape)):
            return self.conform(tensor, shape)
        return self.emit(relax.op.broadcast_to(tensor, relax.ShapeExpr([expression(size) for size in shape])))

    def sizes(self, value: Value) -> list[Size]:
        """The entries of an integer tensor. Those that only running tells become measured variables."""
        value = self.resolve(value)
        if is_constant(value):
            return [int(entry) for entry in dense(value).flat]
        if isinstance(value, Symbolic):
            return [self.facts.simplify(entry) for entry in value.sizes.flat]
        return list(self._once(("sizes", id(value)), value, self._read))

    def measure(self, counts: relax.Expr) -> list[Size]:
        """A variable for each entry of an int64 vector that is never negative."""
        variables = [self.facts.variable("measured", measured=True) for _ in range(ir.shape_of(counts)[0])]
        self.builder.match_cast(self.builder.emit(relax.op.tensor_to_shape(counts)), relax.ShapeType(variables))
        return list(variables)

    def settle(self, shape: Sequence[Size]) -> list[Size]:
        """Simplify sizes that are never negative, and name long or measured ones so that they cannot keep growing."""
        return [self._name(size) for size in map(self.facts.simplify, shape)]

    def shorten(self, size: Size) -> Size:
        """`settle` for one size, which may be negative."""
        size = self.facts.simplify(size)
        if not self.facts.is_measured(size) or (isinstance(size, tirx.Sub) and _are_variables(size.a, size.b)):
            return size
        above, below = self.settle([most(size, 0), most(-size, 0)])
        return self.facts.simplify(above - below)

    @contextmanager
    def branch(self, skipped: Condition) -> Iterator[Branch]:
        """Collect what is emitted apart from the rest. The caller sets the branch's result."""
        outer, branch = self._emitted, Branch()
        self._emitted = dict(outer)
        self.builder.begin_scope([])
        self.builder._begin_binding_block()
        try:
            with self.facts.unless(skipped):
                yield branch
        finally:
            branch.block = self.builder._end_block()
            self.builder.end_scope()
            self._emitted = outer

    def _name(self, size: Size, always: bool = False) -> Size:
        if isinstance(size, int | tirx.Var) or not (always or self.facts.is_measured(size) or is_long(size)):
            return size

        def bind(size: Size) -> tirx.Var:
            variable = self.facts.variable("computed", self.facts.is_measured(size))
            computed = self.emit(ir.call(Computed(), [relax.ShapeExpr([size])], relax.ShapeType(ndim=1)))
            self.builder.match_cast(computed, relax.ShapeType([variable]))
            return variable

        return self.facts.simplify(self._once(self.facts.key(size), size, bind))

    def _is_flexible(self, size: Size) -> bool:
        """Whether running decides if the size is a 1 that broadcasts."""
        return not isinstance(size, int) and (self.facts.case.general or self.facts.is_measured(size))

    def _broadcast_sizes(self, first: Size, second: Size, shapes: Sequence[Sequence[Size]]) -> Size:
        need = f"shapes that broadcast, but is given {' and '.join(map(spell_shape, shapes))}"
        facts, pairs = self.facts, ((first, second), (second, first))
        for size, other in pairs:
            if not facts.is_measured(size) and facts.bounds(size)[1] == 1:  # such as the length of x[-1:]
                facts.unify(size, 1)
                return other
        if same(facts.simplify(first - second), 0):
            return facts.unify(first, second)
        flexible = [size for size, other in pairs if self._is_flexible(size) and facts.may_be_stretched(size, other)]
        facts.assumed = facts.assumed or any(
            not self._is_flexible(size) and facts.may_be_stretched(size, other) for size, other in pairs
        )
        if not flexible:
            return facts.unify(first, second, need)
        facts.require(any_of([equal(first, second), *(equal(size, 1) for size in flexible)]), need)
        if len(flexible) == 2:
            return self._merge(first, second)
        return second if flexible[0] is first else first

    def _merge(self, first: Size, second: Size) -> Size:
        """Whichever is not 1. Sizes that have met before give the same result again, so that stretching soon ends."""
        one, other = (self._merged.get(size, frozenset([self.facts.key(size)])) for size in (first, second))
        if one >= other or one <= other:
            return first if one >= other else second
        size = self._once(one | other, None, lambda _: self._name(choose(equal(first, 1), second, first), always=True))
        if isinstance(size, tirx.Var):
            self._merged[size] = one | other
        return self.facts.simplify(size)

    def _read(self, value: relax.Expr) -> list[Size]:
        """Relax takes every size variable to be at least 0, so each entry is the difference of two."""
        count = product(self.shape(value))
        if not isinstance(count, int):
            raise UnsupportedError("takes sizes or axes from a tensor whose length is dynamic, so the rank is unknown")
        if count == 0:
            return []

        def part(index: list[tirx.Expr], source: te.Tensor) -> tirx.Expr:
            limit = expression(_LARGEST_READ)
            entry = tirx.max(tirx.min(source[index[0] // 2].astype("int64"), limit), -limit)
            return tirx.max(tirx.Select(equal(index[0] % 2, 0), entry, -entry), expression(0))

        parts = self.measure(self.generate("sizes", [2 * count], part, self.conform(value, [count])))
        return [above - below for above, below in zip(parts[::2], parts[1::2], strict=True)]

    def _materialise(self, value: Symbolic) -> relax.Expr:
        def element(index: list[tirx.Expr], entries: list[tirx.Expr]) -> tirx.Expr:
            return select_entry(entries, index[0]).astype(value.dtype)

        entries = [expression(size) for size in self.sizes(value)]
        if all(isinstance(entry, tirx.IntImm) for entry in entries):
            return self.tensor(symbolic(map(int, entries), value.shape, value.dtype))
        return self.conform(self.generate("from_sizes", [len(entries)], element, entries), value.shape)

    def _once(self, key: object, subject: Any, make: Callable[[Any], Any]) -> Any:
        if key not in self._emitted:
            self._emitted[key] = subject, make(subject)  # holding the subject keeps its id from being reused
        return self._emitted[key][1]


def _are_variables(*sizes: Size) -> bool:
    return all(isinstance(size, tirx.Var) for size in sizes)


def broadcast_entry(tensor: te.Tensor, index: Sequence[tirx.Expr]) -> tirx.Expr:
    own = zip(index[len(index) - len(tensor.shape) :], tensor.shape, strict=True)
    return tensor(*(0 if isinstance(size, tirx.IntImm) and int(size) == 1 else at for at, size in own))


def select_entry(entries: Sequence[Size], position: Size) -> Any:
    """`entries[position]` for a position that may be symbolic."""
    result = entries[-1]
    for candidate in reversed(range(len(entries) - 1)):
        result = choose(equal(position, candidate), entries[candidate], result)
    return result
