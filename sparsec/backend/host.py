"""Translate the final Relax function into the host function, which sizes tensors and calls the kernels in order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import relax, tirx

from sparsec import ir, ops
from sparsec.backend.caches import lent_results
from sparsec.backend.code import Code, extern
from sparsec.backend.control import Control
from sparsec.backend.functions import Functions, size_sources
from sparsec.backend.sizes import Sizes
from sparsec.backend.tensors import Tensor, Tensors, leaves
from sparsec.backend.weights import Weights
from sparsec.errors import UnsupportedError
from sparsec.ir import Size
from sparsec.ops.cache import InPlace, Prefix, Room, Wanted
from sparsec.ops.loops import Loop, LoopEnd, LoopSteps, LoopValue
from sparsec.ops.sizes import Computed
from sparsec.runtime.manifest import Kernel, Port
from sparsec.schedules.tir import Expr, index


@dataclass(frozen=True)
class HostFunction:
    functions: dict[str, tirx.PrimFunc]
    kernels: tuple[Kernel, ...]


def translate(main: relax.Function, inputs: Sequence[Port], functions: Functions, weights: Weights) -> HostFunction:
    return _Translator(functions, weights).translate(main, inputs)


def results_of(main: relax.Function) -> list[relax.TensorType]:
    result = main.body.body.ty
    return list(result.fields) if isinstance(result, relax.TupleType) else [result]


class _Translator:
    """A Relax value becomes a Tensor, a size, a tuple of sizes for a shape, or a list for a tuple."""

    def __init__(self, functions: Functions, weights: Weights) -> None:
        self._functions = functions
        self._weights = weights
        self._code = Code()
        self._sizes = Sizes(self._code)
        self._values: dict[relax.Expr, Any] = {}
        self._tensors = Tensors(self._code, self._sizes)
        self._control = Control(self._code, self._sizes, self._tensors, self._evaluate)
        self._kernels: list[Kernel] = []
        self._weights_address = self._code.new_cell()

    def translate(self, main: relax.Function, inputs: Sequence[Port]) -> HostFunction:
        code = self._code
        request = [self._words(parameter.ty) for parameter in main.params]
        reply = [self._words(result) for result in results_of(main)]
        lendable = {position for position, _ in lent_results(main).values()}
        for slot, (parameter, port, words) in enumerate(zip(main.params, inputs, request, strict=True)):
            self._receive(parameter, port, slot, words, slot in lendable)
        self._sizes.check()
        for condition, message in ir.requirements_of(main):
            self._sizes.require(condition, message)
        self._sizes.check()
        result = self._evaluate(main.body)
        for output, (tensor, words) in enumerate(zip(leaves(result), reply, strict=True)):
            self._deliver(tensor, output, words)
        slots = self._tensors.plan(len(request))  # each input has a slot, in case it must be copied
        layout = (sum(map(len, request)), sum(map(len, reply)), code.cells, slots, len(reply))
        return HostFunction(code.functions(layout), tuple(self._kernels))

    def _words(self, tensor: relax.TensorType) -> list[Expr]:
        return [self._code.new_cell() for _ in range(2 + tensor.ndim)]

    def _receive(self, parameter: relax.Var, port: Port, slot: int, words: list[Expr], lendable: bool) -> None:
        address, location, *shape = words
        given = Tensor(address, tuple(shape), _item_bytes(parameter.ty))
        self._sizes.match(ir.shape_of(parameter), shape, f"input {port.name!r}")
        if port.sparse:  # the address is of a CSR array, which the caller has padded
            self._values[parameter] = given
            return
        code, placed = self._code, self._code.new_cell()
        place = code.store(placed, extern("sparsec_input", slot, address, location, self._tensors.bytes_of(given)))
        lent = code.keep(tirx.max(-location, index(0))) if lendable else None
        code.add(place if lent is None else tirx.IfThenElse(lent > 0, code.store(placed, address), place))
        self._values[parameter] = replace(given, address=placed, lent=lent)

    def _deliver(self, tensor: Tensor, output: int, words: list[Expr]) -> None:
        if tensor.storage and tensor.storage.output is None:
            tensor.storage.output = output
        for cell, size in zip(words[2:], tensor.shape, strict=True):
            self._code.add(self._code.store(cell, size))
        code, size = self._code, self._tensors.bytes_of(tensor)
        delivery = tirx.Evaluate(extern("sparsec_deliver", output, code.cell_of(words[0]), tensor.address, size))
        if tensor.lent is None:
            code.add(delivery)
        else:
            lent = [code.store(words[0], tensor.address), code.store(words[1], -tensor.lent)]
            code.either(tensor.lent > 0, lent, [delivery])

    def _evaluate(self, expr: relax.Expr) -> Any:
        if expr in self._values:
            return self._values[expr]
        if tvm.ir.is_prim_expr(expr):
            return self._sizes.value(expr) if "int" in str(expr.ty) else self._sizes.translate(expr)
        if (array := ir.array_of(expr)) is not None:
            address = self._weights_address + index(self._weights.add(array))
            return self._values.setdefault(expr, Tensor(address, array.shape, array.itemsize))
        if isinstance(expr, relax.Call):
            return self._call(expr)
        if isinstance(expr, relax.Tuple):
            return [self._evaluate(field) for field in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            return self._evaluate(expr.tuple_value)[expr.index]
        if isinstance(expr, relax.ShapeExpr):
            return tuple(self._sizes.value(size) for size in expr.values)
        if isinstance(expr, relax.If):
            return self._control.choose(expr)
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
            arguments = [leaf for argument in ir.arguments_of(call) for leaf in leaves(self._evaluate(argument))]
            if isinstance(kernel, InPlace):
                results = self._tensors.allocate_unless_lent(self._shape(call.ty), _item_bytes(call.ty), arguments[0])
            else:
                results = self._allocate(call.ty)
            self._launch(Kernel(kernel.symbol, tuple(kernel.layers)), arguments, results)
            return results
        if isinstance(spec := ir.spec_of(call, object), Loop | LoopEnd | LoopSteps | LoopValue):
            return self._control.loop_part(spec, [self._evaluate(argument) for argument in ir.arguments_of(call)])
        if isinstance(spec, Prefix | Room | Wanted):
            return self._of_cache(spec, self._evaluate(ir.arguments_of(call)[0]), call.ty)
        if ir.spec_of(call, Computed):
            return self._evaluate(ir.arguments_of(call)[0])
        if name == "call_tir":
            return self._call_tir(call)
        if name in ir.VIEWS:
            return self._view(call)
        if name == "shape_of":
            return self._evaluate(call.args[0]).shape
        if name == "tensor_to_shape":
            vector = self._evaluate(call.args[0])
            return tuple(self._tensors.read(vector, at) for at in range(ir.shape_of(call.args[0])[0]))
        raise UnsupportedError(f"no kernel was generated for the operator {spec or name or call.op}")

    def _of_cache(self, spec: Prefix | Room | Wanted, argument: Any, result: relax.Type) -> Any:
        if isinstance(spec, Wanted):
            return (self._code.keep(extern("sparsec_wanted", argument[0])),)
        room = argument.shape[2] if argument.room is None else argument.room
        if isinstance(spec, Prefix):
            return replace(argument, shape=self._shape(result), room=room)
        return (self._code.keep(tirx.max(index(room), argument.lent)),)

    def _view(self, call: relax.Call) -> Tensor:
        source = self._evaluate(call.args[0])
        view = replace(source, shape=self._shape(call.ty))
        have, need = self._sizes.product(source.shape), self._sizes.product(view.shape)
        if have is not need and not (isinstance(have, int) and isinstance(need, int) and have == need):
            notes = [(" of ", have), (" elements cannot take a shape of ", need)]
            self._code.refuse(tirx.NE(index(have), index(need)), "a tensor", notes, "; check the inputs' sizes")
        return view

    def _call_tir(self, call: relax.Call) -> Any:
        arguments = [leaf for argument in call.args[1:] for leaf in leaves(self._evaluate(argument))]
        results = self._allocate(call.ty)
        symbol, function = self._functions.adopt(call.args[0])
        values = [*arguments, *leaves(results)]
        sizes = [values[position].shape[axis] for position, axis in size_sources(function).values()]
        for position, parameter in enumerate(function.params[: len(arguments)]):
            if isinstance(parameter.ty, tvm.ir.PrimType) and str(parameter.ty) != "int64":
                scalar = arguments[position]
                arguments[position] = (index(scalar) if isinstance(scalar, int) else scalar).astype(str(parameter.ty))
        self._launch(Kernel(symbol), arguments, results, sizes)
        return results

    def _launch(self, kernel: Kernel, arguments: list[Any], results: Any, sizes: Sequence[Size] = ()) -> None:
        written = leaves(results)
        words = [
            self._tensors.use(value) if isinstance(value, Tensor) else value for value in (*arguments, *written, *sizes)
        ]
        number = len(self._kernels)
        self._kernels.append(kernel)
        self._functions.need(kernel.symbol)
        result_bytes = sum(self._tensors.bytes_of(tensor) for tensor in written) if written else 1
        runs = tirx.NE(extern("sparsec_begin", number, result_bytes), index(0))
        self._code.when(runs, extern("sparsec_end", number, extern(kernel.symbol, *words, result="int32")))
        self._tensors.step += 1

    def _allocate(self, result: relax.Type) -> Any:
        if isinstance(result, relax.TupleType):
            return [self._allocate(field) for field in result.fields]
        return self._tensors.allocate(self._shape(result), _item_bytes(result))

    def _shape(self, tensor: relax.TensorType) -> tuple[Size, ...]:
        if tensor.shape is None:
            raise UnsupportedError(f"cannot generate code for a tensor of unknown shape, {tensor}")
        return self._evaluate(tensor.shape)


def _item_bytes(tensor: relax.TensorType) -> int:
    return (tvm.DataType(str(tensor.dtype)).bits + 7) // 8
