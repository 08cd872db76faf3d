"""Which operators treat each token by itself, and where their arguments have the tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import relax

from sparsec import ir
from sparsec.ir import Size
from sparsec.ops import Chain, Linear
from sparsec.ops.attention import Attention
from sparsec.ops.quantised import FakeQuantise
from sparsec.passes.graph import Graph, Var
from sparsec.passes.shapes import is_view, order_of, same_size

ELEMENTWISE = frozenset(
    """abs add astype broadcast_to ceil clip cos divide equal erf exp floor greater greater_equal isnan less less_equal
    log logical_and logical_not logical_or maximum minimum multiply negative not_equal power round rsqrt sigmoid sign
    sin sqrt square subtract tanh where nn.gelu nn.gelu_tanh nn.leakyrelu nn.relu nn.silu nn.softplus""".split()  # noqa: SIM905
)
_ALONG_AXES = frozenset(
    "argmax argmin concat max mean min repeat split strided_slice sum take nn.layer_norm nn.log_softmax nn.rms_norm "  # noqa: SIM905
    "nn.softmax".split()
)

Axes = list[int | None]  # None for an argument that is the same for all tokens


@dataclass(frozen=True)
class Tokens:
    """A batch of sequences. A tensor has the batch first and the sequence on its token axis, or both on that axis."""

    batch: Size
    length: Size

    @property
    def total(self) -> Size:
        return self.batch * self.length

    def is_merged(self, shape: Sequence[Size], axis: int) -> bool:
        return same_size(shape[axis], self.total)

    def lie_on(self, shape: Sequence[Size], axis: int) -> bool:
        apart = axis > 0 and same_size(shape[0], self.batch) and same_size(shape[axis], self.length)
        return apart or self.is_merged(shape, axis)


def shape_of(var: relax.Expr) -> list[Size]:
    """That of its first part for a split, and none where it is not known."""
    ty = var.ty.fields[0] if isinstance(var.ty, relax.TupleType) and var.ty.fields else var.ty
    known = isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr)
    return ir.shape_of(Var("part", ty)) if known else []


def tensors_of(graph: Graph, var: Var) -> list[relax.Expr]:
    """Its tensor arguments, with a concatenation's parts listed."""
    value = graph.value(var)
    if isinstance(value, relax.TupleGetItem):
        return [value.tuple_value]
    given = graph.arguments(var) if isinstance(value, relax.Call) else []
    flat = [part for whole in given for part in (whole.fields if isinstance(whole, relax.Tuple) else [whole])]
    return [tensor for tensor in flat if isinstance(tensor.ty, relax.TensorType)]


def argument_axes(graph: Graph, var: Var, axis: int, tokens: Tokens) -> Axes | None:
    """The token axis of each of `tensors_of`, given the result's. None if the operator mixes tokens.

    An argument that is broadcast counts its axes as the result does.
    """
    value, operator, tensors = graph.value(var), graph.operator(var), tensors_of(graph, var)
    shape = shape_of(var)
    if not tensors or not tokens.lie_on(shape, axis):
        return None
    if isinstance(value, relax.TupleGetItem):
        return [axis] if graph.operator(value.tuple_value) == "split" else None
    if spec := graph.spec(var, object):
        return _of_own_operator(spec, len(tensors), shape, axis, tokens)
    if operator in ELEMENTWISE:
        return [axis] * len(tensors)
    if is_view(graph, var):
        return _before_view(shape_of(tensors[0]), shape, axis, tokens)
    if operator == "permute_dims":
        order = order_of(graph, var)
        return [order[axis]] if order[0] == 0 or tokens.is_merged(shape, axis) else None
    if operator == "take" and axes_of(graph, var) == [0] and axis < tensors[1].ty.ndim:
        return [None, axis]
    if operator in _ALONG_AXES and (axes := axes_of(graph, var)):
        keeps_rank = len(shape) == tensors[0].ty.ndim and operator != "take"
        mixed = {axis} if tokens.is_merged(shape, axis) else {0, axis}
        if min(axes) > axis or (keeps_rank and not mixed & set(axes)):
            return [axis] * len(tensors) if operator == "concat" else [axis, *[None] * (len(tensors) - 1)]
    return None


def rebuilt(graph: Graph, var: Var, tensors: Sequence[relax.Expr], shape: Sequence[Size]) -> relax.Expr:
    """The same operator with others for its `tensors_of`, from which it gives this shape."""
    value = graph.value(var)
    assert value is not None
    if isinstance(value, relax.TupleGetItem):
        return relax.TupleGetItem(tensors[0], value.index)
    if spec := graph.spec(var, object):
        return ir.call(spec, tensors, relax.TensorType(shape, ir.dtype_of(var)))
    if is_view(graph, var) or graph.operator(var) == "broadcast_to":
        return (relax.op.reshape if is_view(graph, var) else relax.op.broadcast_to)(tensors[0], list(shape))
    remaining = iter(tensors)

    def substituted(argument: relax.Expr) -> relax.Expr:
        if isinstance(argument, relax.Tuple):
            return relax.Tuple(list(map(substituted, argument.fields)))
        return next(remaining) if isinstance(argument.ty, relax.TensorType) else argument

    return relax.Call(value.op, list(map(substituted, value.args)), value.attrs)


def axes_of(graph: Graph, var: Var) -> list[int]:
    """Those of its first argument that an operator works along."""
    operator, attributes = graph.operator(var), graph.attributes(var)
    if operator == "strided_slice":
        given = graph.arguments(var)[1].fields
    else:
        given = attributes.axes if operator in ("nn.layer_norm", "nn.rms_norm") else attributes.axis
    listed = [] if given is None else list(given) if isinstance(given, Sequence) else [given]
    return [int(at) % tensors_of(graph, var)[0].ty.ndim for at in listed]


def _of_own_operator(spec: object, count: int, shape: Sequence[Size], axis: int, tokens: Tokens) -> Axes | None:
    if isinstance(spec, Attention):
        if axis != 1 or not spec.masked or not same_size(shape[0], tokens.batch):
            return None
        operands: Axes = [1 if heads.layout == "tokens" else 2 for heads in spec.operands]
        return [*operands, *[1] * (count - len(operands) - 1), None]
    by_rows = isinstance(spec, Chain) or (isinstance(spec, Linear) and not spec.sparse_input)
    return [axis] * count if isinstance(spec, FakeQuantise) or (by_rows and axis < len(shape) - 1) else None


def _before_view(source: Sequence[Size], shape: Sequence[Size], axis: int, tokens: Tokens) -> Axes | None:
    for own in range(len(source)):
        if tokens.lie_on(source, own) and same_size(math.prod(source[: own + 1]), math.prod(shape[: axis + 1])):
            merged_before, merged = tokens.is_merged(source, own), tokens.is_merged(shape, axis)
            if merged_before == merged or (axis if merged_before else own) == 1:
                return [own]
    return None
