"""Translate the final Relax function into the host function, which sizes tensors and calls the kernels in order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import tvm
from tvm import relax, tirx

from sparsec import ir, ops
from sparsec.backend.code import Code, Statement, extern
from sparsec.backend.functions import Functions, size_sources
from sparsec.backend.memory import Storage, assign_slots
from sparsec.backend.sizes import Sizes
from sparsec.backend.weights import Weights
from sparsec.errors import UnsupportedError
from sparsec.ir import Size
from sparsec.ops.loops import Loop, LoopEnd, LoopSteps, LoopValue
from sparsec.runtime.manifest import Kernel, Port
from sparsec.schedules.tir import Expr, index

VIEWS = frozenset({"reshape", "squeeze", "expand_dims", "flatten"})

_TYPICAL_SIZE = 32  # stands for a dynamic size when slots are planned


@dataclass(frozen=True)
class _Tensor:
    address: Expr
    shape: tuple[Size, ...]
    item_bytes: int
    storage: Storage | None = None  # None for an input or a constant


@dataclass(frozen=True)
class _Loop:
    count: Size
    steps: Expr  # the cell that counts them
    values: list[_Tensor]
    conditional: bool = False


@dataclass(frozen=True)
class HostFunction:
    functions: dict[str, tirx.PrimFunc]
    kernels: tuple[Kernel, ...]
    slots: int


def translate(main: relax.Function, inputs: Sequence[Port], functions: Functions, weights: Weights) -> HostFunction:
    return _Translator(functions, weights).translate(main, inputs)


def results_of(main: relax.Function) -> list[relax.TensorType]:
    result = main.body.body.ty
    return list(result.fields) if isinstance(result, relax.TupleType) else [result]


class _Translator:
    """A Relax value becomes a _Tensor, a size, a tuple of sizes for a shape, or a list for a tuple."""

    def __init__(self, functions: Functions, weights: Weights) -> None:
        self._functions = functions
        self._weights = weights
        self._code = Code()
        self._sizes = Sizes(self._code)
        self._values: dict[relax.Expr, Any] = {}
        self._storages: list[Storage] = []
        self._kernels: list[Kernel] = []
        self._step = 0
        self._weights_address = self._code.new_cell()

    def translate(self, main: relax.Function, inputs: Sequence[Port]) -> HostFunction:
        code = self._code
        request = [self._words(parameter.ty) for parameter in main.params]
        reply = [self._words(result) for result in results_of(main)]
        for slot, (parameter, port, words) in enumerate(zip(main.params, inputs, request, strict=True)):
            self._receive(parameter, port, slot, words)
        self._sizes.check()
        for condition, message in ir.requirements_of(main):
            self._sizes.require(condition, message)
        self._sizes.check()
        result = self._evaluate(main.body)
        for output, (tensor, words) in enumerate(zip(_leaves(result), reply, strict=True)):
            self._deliver(tensor, output, words)
        slots = assign_slots(self._storages)
        for storage in self._storages:
            storage.slot += len(request)  # each input has a slot, in case it must be copied
        layout = (sum(map(len, request)), sum(map(len, reply)), code.cells, len(request) + slots, len(reply))
        return HostFunction(code.functions(layout), tuple(self._kernels), slots)

    def _words(self, tensor: relax.TensorType) -> list[Expr]:
        return [self._code.new_cell() for _ in range(2 + tensor.ndim)]

    def _receive(self, parameter: relax.Var, port: Port, slot: int, words: list[Expr]) -> None:
        address, location, *shape = words
        given = _Tensor(address, tuple(shape), _item_bytes(parameter.ty))
        self._sizes.match(ir.shape_of(parameter), shape, f"input {port.name!r}")
        if port.sparse:  # the address is of a CSR array, which the caller has padded
            self._values[parameter] = given
            return
        placed = self._code.keep(extern("sparsec_input", slot, address, location, self._bytes(given)))
        self._values[parameter] = replace(given, address=placed)

    def _deliver(self, tensor: _Tensor, output: int, words: list[Expr]) -> None:
        if tensor.storage and tensor.storage.output is None:
            tensor.storage.output = output
        for cell, size in zip(words[2:], tensor.shape, strict=True):
            self._code.add(self._code.store(cell, size))
        self._code.call("sparsec_deliver", output, self._code.cell_of(words[0]), tensor.address, self._bytes(tensor))

    def _evaluate(self, expr: relax.Expr) -> Any:
        if expr in self._values:
            return self._values[expr]
        if tvm.ir.is_prim_expr(expr):
            return self._sizes.value(expr) if "int" in str(expr.ty) else self._sizes.translate(expr)
        if (array := ir.array_of(expr)) is not None:
            address = self._weights_address + index(self._weights.add(array))
            return self._values.setdefault(expr, _Tensor(address, array.shape, array.itemsize))
        if isinstance(expr, relax.Call):
            return self._call(expr)
        if isinstance(expr, relax.Tuple):
            return [self._evaluate(field) for field in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            return self._evaluate(expr.tuple_value)[expr.index]
        if isinstance(expr, relax.ShapeExpr):
            return tuple(self._sizes.value(size) for size in expr.values)
        if isinstance(expr, relax.If):
            return self._choose(expr)
        if isinstance(expr, relax.SeqExpr):
            for block in expr.blocks:
                for binding in block.bindings:
                    self._bind(binding)
            return self._evaluate(expr.body)
        raise UnsupportedError(f"cannot generate code for the {type(expr).__name__} {expr}")

    def _bind(self, binding: relax.Binding) -> None:
        value = self._values[binding.var] = self._evaluate(binding.value)
        if isinstance(binding, relax.MatchCast):
            self._match(binding.ty, value)
            self._sizes.check()

    def _match(self, pattern: relax.Type, value: Any) -> None:
        if isinstance(pattern, relax.TupleType):
            for field, item in zip(pattern.fields, value, strict=True):
                self._match(field, item)
        elif isinstance(pattern, relax.ShapeType) and pattern.values is not None:
            self._sizes.match(list(pattern.values), value, "a shape that depends on the inputs")
        elif isinstance(pattern, relax.TensorType) and pattern.shape is not None:
            self._sizes.match(list(pattern.shape.values), value.shape, "a tensor that depends on the inputs")

    def _call(self, call: relax.Call) -> Any:
        name = ir.operator_name(call)
        if kernel := ir.spec_of(call, ops.Kernel):
            arguments = [leaf for argument in ir.arguments_of(call) for leaf in _leaves(self._evaluate(argument))]
            results = self._allocate(call.ty)
            self._launch(Kernel(kernel.symbol, tuple(kernel.layers)), arguments, results)
            return results
        if spec := ir.spec_of(call, Loop | LoopEnd | LoopSteps | LoopValue):
            return self._loop_part(spec, [self._evaluate(argument) for argument in ir.arguments_of(call)])
        if name == "call_tir":
            return self._call_tir(call)
        if name in VIEWS:
            return self._view(call)
        if name == "shape_of":
            return self._evaluate(call.args[0]).shape
        if name == "tensor_to_shape":
            vector = self._evaluate(call.args[0])
            return tuple(self._read(vector, at) for at in range(ir.shape_of(call.args[0])[0]))
        raise UnsupportedError(
            f"no kernel was generated for the operator {ir.spec_of(call, object) or name or call.op}"
        )

    def _view(self, call: relax.Call) -> _Tensor:
        source = self._evaluate(call.args[0])
        view = replace(source, shape=self._shape(call.ty))
        have, need = self._sizes.product(source.shape), self._sizes.product(view.shape)
        if have is not need and not (isinstance(have, int) and isinstance(need, int) and have == need):
            notes = [(" of ", have), (" elements cannot take a shape of ", need)]
            self._code.refuse(tirx.NE(index(have), index(need)), "a tensor", notes, "; check the inputs' sizes")
        return view

    def _call_tir(self, call: relax.Call) -> Any:
        arguments = [leaf for argument in call.args[1:] for leaf in _leaves(self._evaluate(argument))]
        results = self._allocate(call.ty)
        symbol, function = self._functions.adopt(call.args[0])
        values = [*arguments, *_leaves(results)]
        sizes = [values[position].shape[axis] for position, axis in size_sources(function).values()]
        for position, parameter in enumerate(function.params[: len(arguments)]):
            if isinstance(parameter.ty, tvm.ir.PrimType) and str(parameter.ty) != "int64":
                scalar = arguments[position]
                arguments[position] = (index(scalar) if isinstance(scalar, int) else scalar).astype(str(parameter.ty))
        self._launch(Kernel(symbol), arguments, results, sizes)
        return results

    def _launch(self, kernel: Kernel, arguments: list[Any], results: Any, sizes: Sequence[Size] = ()) -> None:
        written = _leaves(results)
        words = [self._use(value) if isinstance(value, _Tensor) else value for value in (*arguments, *written, *sizes)]
        number = len(self._kernels)
        self._kernels.append(kernel)
        self._functions.need(kernel.symbol)
        result_bytes = sum(self._bytes(tensor) for tensor in written) if written else 1
        runs = tirx.NE(extern("sparsec_begin", number, result_bytes), index(0))
        self._code.when(runs, extern("sparsec_end", number, extern(kernel.symbol, *words, result="int32")))
        self._step += 1

    def _choose(self, choice: relax.If) -> Any:
        """Each branch copies what it gives into memory that both share."""
        condition = self._evaluate(choice.cond)
        if isinstance(condition, _Loop):
            return self._repeat(condition, choice.true_branch)
        flag = self._read(condition, 0) if isinstance(condition, _Tensor) else index(condition)
        merged = None
        branches: list[list[Statement]] = []
        for branch in (choice.true_branch, choice.false_branch):
            with self._code.block() as statements, self._sizes.branch():
                given = self._evaluate(branch)
                merged = self._like(given) if merged is None else merged
                for source, target in zip(_leaves(given), _leaves(merged), strict=True):
                    self._copy(source, target)
                self._step += 1
            branches.append(statements)
        self._code.either(tirx.NE(flag, index(0)), *branches)
        return merged

    def _loop_part(self, spec: object, arguments: list[Any]) -> Any:
        if isinstance(spec, Loop):
            return _Loop(arguments[0], self._code.new_cell(), arguments[1:], spec.conditional)
        if isinstance(spec, LoopValue):
            return arguments[0].values[spec.index]
        return (arguments[0].steps,) if isinstance(spec, LoopSteps) else arguments

    def _repeat(self, loop: _Loop, body: relax.SeqExpr) -> _Loop:
        """The carried tensors have memory of their own, and each step ends by copying into it."""
        code = self._code
        carried = [self._duplicate(tensor) for tensor in loop.values]
        older, first = list(self._storages), self._step
        code.add(code.store(loop.steps, 0))
        with code.block() as statements, self._sizes.branch():
            loop.values[:] = carried
            results = self._evaluate(body)
        end = next(b.value for block in body.blocks for b in block.bindings if ir.spec_of(b.value, LoopEnd))
        rows = results[len(carried) :]
        stacks = []
        for row, argument in zip(rows, ir.arguments_of(end)[len(carried) :], strict=True):
            shape = (loop.count, *self._shape(argument.ty))
            stacks.append(_Tensor(code.new_cell(), shape, row.item_bytes, self._storage(shape, row.item_bytes)))
            self._reserve(stacks[-1], self._bytes(stacks[-1]))
        with code.block() as ending, self._sizes.branch():
            for row, stack in zip(rows, stacks, strict=True):
                size = index(self._bytes(row))
                code.call("sparsec_copy", self._use(stack) + loop.steps * size, self._use(row), size)
            held = [tensor.storage for tensor in carried]
            sources = [self._duplicate(new) if new.storage in held else new for new in results[: len(carried)]]
            for source, target in zip(sources, carried, strict=True):
                self._copy(source, target)
            code.add(code.store(loop.steps, loop.steps + 1))
        # A read gives 0 once the call has failed, which ends the loop.
        going = extern("sparsec_read", self._use(carried[0]), 1) if loop.conditional else extern("sparsec_running")
        code.repeat(tirx.And(loop.steps < index(loop.count), tirx.NE(going, index(0))), statements + ending)
        for stack in stacks:
            assert stack.storage
            stack.storage.first = first
        for storage in older:  # the next step reads again what this one did
            storage.last = self._step if storage.last >= first else storage.last
        self._storages.sort(key=lambda storage: storage.first)
        self._step += 1
        return _Loop(loop.count, loop.steps, [*map(self._duplicate, carried), *stacks])

    def _duplicate(self, tensor: _Tensor) -> _Tensor:
        copy = self._like(tensor)
        self._copy(tensor, copy)
        self._step += 1
        return copy

    def _like(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._like(item) for item in value]
        shape = tuple(self._code.new_cell() for _ in value.shape)
        return _Tensor(self._code.new_cell(), shape, value.item_bytes, self._storage(value.shape, value.item_bytes))

    def _copy(self, source: _Tensor, target: _Tensor) -> None:
        if len(source.shape) != len(target.shape):
            raise UnsupportedError("the branches of an If give tensors of different ranks")
        for cell, size in zip(target.shape, source.shape, strict=True):
            self._code.add(self._code.store(cell, size))
        self._reserve(target, self._bytes(source))
        self._code.call("sparsec_copy", self._use(target), self._use(source), self._bytes(source))

    def _allocate(self, result: relax.Type) -> Any:
        if isinstance(result, relax.TupleType):
            return [self._allocate(field) for field in result.fields]
        shape, item_bytes = self._shape(result), _item_bytes(result)
        tensor = _Tensor(self._code.new_cell(), shape, item_bytes, self._storage(shape, item_bytes))
        self._reserve(tensor, self._bytes(tensor))
        return tensor

    def _storage(self, shape: Sequence[Size], item_bytes: int) -> Storage:
        typical = item_bytes * prod(size if isinstance(size, int) else _TYPICAL_SIZE for size in shape)
        self._storages.append(Storage(self._step, self._step, typical))
        return self._storages[-1]

    def _reserve(self, tensor: _Tensor, size: Size) -> None:
        def statement() -> tirx.Stmt:
            assert tensor.storage
            if tensor.storage.output is None:
                return self._code.store(tensor.address, extern("sparsec_reserve", tensor.storage.slot, size))
            return self._code.store(tensor.address, extern("sparsec_output", tensor.storage.output, size))

        self._code.add(statement)

    def _use(self, tensor: _Tensor) -> Expr:
        if tensor.storage:
            tensor.storage.last = self._step
        return tensor.address

    def _read(self, tensor: _Tensor, at: Size) -> Expr:
        address = self._use(tensor) + index(at * tensor.item_bytes)
        return self._code.keep(extern("sparsec_read", address, tensor.item_bytes))

    def _shape(self, tensor: relax.TensorType) -> tuple[Size, ...]:
        if tensor.shape is None:
            raise UnsupportedError(f"cannot generate code for a tensor of unknown shape, {tensor}")
        return self._evaluate(tensor.shape)

    def _bytes(self, tensor: _Tensor) -> Size:
        return self._sizes.product(tensor.shape, tensor.item_bytes)


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, list | tuple) else [value]


def _item_bytes(tensor: relax.TensorType) -> int:
    return (tvm.DataType(str(tensor.dtype)).bits + 7) // 8
