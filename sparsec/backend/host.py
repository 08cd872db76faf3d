"""Translate the final Relax function into the host function, which sizes tensors and calls the kernels in order."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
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
from sparsec.ops.sizes import Computed, Draw
from sparsec.runtime.manifest import Kernel, Metadata, Port
from sparsec.schedules.tir import Expr, index


@dataclass(frozen=True)
class HostFunction:
    functions: dict[str, tirx.PrimFunc]
    kernels: tuple[Kernel, ...]
    needed: dict[str, tirx.PrimFunc]  # the kernels and all that they call, by symbol
    programs: int


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[Port]
    outputs: Sequence[Port]  # each with the highest rank that any program gives it
    overridable: Sequence[Port] = ()  # a general program takes these after the inputs
    defaults: Mapping[str, np.ndarray] = field(default_factory=dict)  # of those
    refusals: Mapping[str, str] = field(default_factory=dict)  # why the file's other initializers cannot be fed
    metadata: Metadata = field(default_factory=Metadata)


def translate(
    usual: tvm.IRModule, general: Iterable[tvm.IRModule], signature: Signature, weights: Weights
) -> HostFunction:
    """Each general program runs if those before it refuse the inputs' sizes."""
    code, kernels, needed = Code(), list[Kernel](), dict[str, tirx.PrimFunc]()
    weights_address = code.new_cell()
    request, reply = (
        [[code.new_cell() for _ in range(2 + len(port.shape))] for port in ports]
        for ports in (signature.inputs, signature.outputs)
    )
    slots = []
    for program in itertools.chain([usual], general):
        functions = Functions(program)
        translator = _Translator(code, functions, weights, weights_address, kernels)
        slots.append(translator.translate(program["main"], signature, request, reply))
        needed |= functions.needed
        code.end_program()
    locations = [request[position][1] for position, _ in lent_results(usual["main"]).values()]
    nothing_lent = functools.reduce(tirx.min, locations, index(0)) >= 0
    layout = (sum(map(len, request)), sum(map(len, reply)), code.cells, max(slots), len(reply))
    return HostFunction(code.functions(layout, nothing_lent), tuple(kernels), needed, len(slots))


def results_of(main: relax.Function) -> list[relax.TensorType]:
    result = main.body.body.ty
    return list(result.fields) if isinstance(result, relax.TupleType) else [result]


class _Translator:
    """Of one program. A Relax value becomes a Tensor, a size, a tuple of sizes for a shape, or a list for a tuple."""

    def __init__(
        self, code: Code, functions: Functions, weights: Weights, weights_address: Expr, kernels: list[Kernel]
    ) -> None:
        self._code = code
        self._functions = functions
        self._weights = weights
        self._weights_address = weights_address
        self._kernels = kernels
        self._sizes = Sizes(code)
        self._values: dict[relax.Expr, Any] = {}
        self._tensors = Tensors(code, self._sizes)
        self._control = Control(code, self._sizes, self._tensors, self._evaluate)

    def translate(
        self, main: relax.Function, signature: Signature, request: list[list[Expr]], reply: list[list[Expr]]
    ) -> int:
        """Returns the number of slots that it needs."""
        lendable = {position for position, _ in lent_results(main).values()}
        for slot, (parameter, port, words) in enumerate(zip(main.params, signature.inputs, request, strict=False)):
            self._receive(parameter, port, slot, words, slot in lendable)
        word = 0
        for slot, port in zip(range(len(request), len(main.params)), signature.overridable, strict=False):
            self._receive_override(main.params[slot], signature.defaults[port.name], slot, word)
            word += 2 + len(port.shape)
        self._sizes.check()
        for condition, message in ir.requirements_of(main):
            self._sizes.require(condition, message)
        self._sizes.check()
        result = self._evaluate(main.body)
        for output, (tensor, words) in enumerate(zip(leaves(result), reply, strict=True)):
            self._deliver(tensor, output, words)
        return self._tensors.plan(len(main.params))  # each input has a slot, in case it must be copied

    def _receive_override(self, parameter: relax.Var, default: np.ndarray, slot: int, word: int) -> None:
        code = self._code
        address, location, *given = (code.keep(extern("sparsec_override", word + at)) for at in range(2 + default.ndim))
        fed = tirx.NE(address, index(0))
        shape = [code.keep(tirx.Select(fed, size, index(own))) for size, own in zip(given, default.shape, strict=True)]
        self._sizes.match(ir.shape_of(parameter), shape, f"input {parameter.name!r}")
        tensor = Tensor(
            code.keep(self._weights_address + index(self._weights.add(default))), tuple(shape), default.itemsize
        )
        placed = extern("sparsec_input", slot, address, location, self._tensors.bytes_of(tensor))
        code.add(tirx.IfThenElse(fed, code.store(tensor.address, placed), None))
        self._values[parameter] = tensor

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
        self._tensors.write_into(tensor, output, words)
        for cell, size in itertools.zip_longest(words[2:], tensor.shape, fillvalue=-1):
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
            return [self._evaluate(item) for item in expr.fields]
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
            for part, item in zip(pattern.fields, value, strict=True):
                self._match(part, item)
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
        if draw := ir.spec_of(call, Draw):
            return (self._code.keep(extern("sparsec_draw", int(draw.seeded))),)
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
            return [self._allocate(part) for part in result.fields]
        return self._tensors.allocate(self._shape(result), _item_bytes(result))

    def _shape(self, tensor: relax.TensorType) -> tuple[Size, ...]:
        if tensor.shape is None:
            raise UnsupportedError(f"cannot generate code for a tensor of unknown shape, {tensor}")
        return self._evaluate(tensor.shape)


def _item_bytes(tensor: relax.TensorType) -> int:
    return (tvm.DataType(str(tensor.dtype)).bits + 7) // 8
