"""Count a planned model's work at given input shapes, and predict the time of what is not a layer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import tvm
from tvm import relax, tirx

from sparsec import ir
from sparsec.compiler import Plan
from sparsec.ops import Layer, Linear
from sparsec.ops.loops import Loop
from sparsec.sparsity.matrix import Matrix

_READS_A_PART = ("take", "strided_slice", "dynamic_strided_slice", "gather_nd", "gather_elements")


@dataclass(frozen=True)
class LayerWork:
    weight: Matrix  # as the file has it
    tokens: int | None  # None if it depends on the inputs' values
    calls: int  # more than one in a loop
    step_seconds: float = 0.0  # of its epilogue for one token, which is the same in every format


@dataclass(frozen=True)
class Work:
    layers: Mapping[tuple[int, str], LayerWork]  # by the node's position and name
    other_flops: int
    other_seconds: float


def count_work(plan: Plan, shapes: Mapping[str, Sequence[int]]) -> Work:
    """Products and softmaxes are counted as imported, since planning may merge them into operators of its own."""
    rates = plan.target.rates
    assert plan.findings.module
    imported = _Sized(plan.findings.module["main"], [shapes[port.name] for port in plan.source.inputs])
    layers, flops, softmax_values = {}, 0, 0
    for call, repeats in imported.calls():
        name = ir.operator_name(call)
        if layer := ir.spec_of(call, Layer):
            values = imported.elements(call.ty)
            tokens = values // max(layer.weight.shape[0], 1) if values else None
            layers[layer.origin.position, layer.origin.name] = LayerWork(layer.weight, tokens, repeats)
        elif name == "matmul":
            flops += 2 * repeats * imported.elements(call.ty) * imported.size(ir.shape_of(call.args[0])[-1])
        elif name == "nn.softmax":
            softmax_values += repeats * imported.elements(call.ty)

    planned = _Sized(plan.ir_module["main"], [shapes[port.name] for port in plan.source.inputs])
    seconds = flops / rates.flops + softmax_values / rates.exponentials
    for call, repeats in planned.calls():
        if layer := ir.spec_of(call, Layer):
            cost = layer.weight.shape[0] * sum(step.cost for step in layer.epilogue)
            key = layer.origin.position, layer.origin.name
            layers[key] = replace(layers[key], step_seconds=cost / rates.exponentials)
            if isinstance(layer, Linear) and (values := planned.elements(call.ty)):  # it may run on only some tokens
                layers[key] = replace(layers[key], tokens=values // layer.weight.shape[0])
        elif ir.operator_name(call) not in ir.VIEWS:
            seconds += repeats * (planned.bytes_moved(call) / rates.bytes + 1 / rates.kernels)
    return Work(layers, flops, seconds)


class _Sized:
    """A function whose dynamic sizes have values. A size that depends on data counts as 0."""

    def __init__(self, function: relax.Function, shapes: Sequence[Sequence[int]]) -> None:
        self._function = function
        self._analyzer = tvm.sym.Analyzer()
        given: dict[tirx.Var, int] = {}
        for parameter, shape in zip(function.params, shapes, strict=False):
            given |= {
                s: value for s, value in zip(ir.shape_of(parameter), shape, strict=False) if isinstance(s, tirx.Var)
            }
        for variable, value in given.items():
            self._analyzer.bind(variable, tirx.IntImm("int64", value))

    def calls(self) -> Iterator[tuple[relax.Call, int]]:
        """Each with the times that it runs. Both branches of an If count, and a loop of unknown length counts once."""
        return self._calls(self._function.body, 1)

    def _calls(self, scope: relax.SeqExpr, repeats: int) -> Iterator[tuple[relax.Call, int]]:
        steps: dict[relax.Var, int] = {}
        for binding in (binding for block in scope.blocks for binding in block.bindings):
            value = binding.value
            if loop := ir.spec_of(value, Loop):
                most = ir.arguments_of(value)[0]
                steps[binding.var] = 1 if loop.conditional else max(self.size(most), 1)
            elif isinstance(value, relax.If):
                yield from self._calls(value.true_branch, repeats * steps.get(value.cond, 1))
                yield from self._calls(value.false_branch, repeats)
            elif isinstance(value, relax.Call):
                yield value, repeats

    def size(self, size: ir.Size) -> int:
        size = size if isinstance(size, int) else self._analyzer.simplify(size)
        return int(size) if isinstance(size, int | tirx.IntImm) else 0

    def elements(self, kind: relax.Type) -> int:
        if isinstance(kind, relax.TupleType):
            return sum(map(self.elements, kind.fields))
        if isinstance(kind, relax.TensorType) and isinstance(kind.shape, relax.ShapeExpr):
            return math.prod(map(self.size, kind.shape.values))
        return 0

    def bytes_moved(self, call: relax.Call) -> int:
        written = self.elements(call.ty)
        partial = ir.operator_name(call) in _READS_A_PART
        return 4 * (written + (written if partial else sum(self.elements(argument.ty) for argument in call.args)))
