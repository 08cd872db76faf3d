"""Where only some tokens are read, such as a classifier's first, compute the last layers for those alone."""

import math

import tvm
from tvm import relax

from sparsec import ir
from sparsec.ops import Chain, Linear
from sparsec.ops.attention import Attention
from sparsec.ops.quantised import FakeQuantise, IntegerLayer
from sparsec.passes.graph import Graph, Var, block_pass
from sparsec.passes.shapes import (
    features_of,
    float_tensor,
    only_regroups_tokens,
    reshaped,
    same_shape,
    simplified,
    ungrouped,
)
from sparsec.passes.tokenwise import axes_of, rebuilt, tensors_of

_LONG = 1 << 31


@block_pass
def pick_tokens_early(graph: Graph) -> None:
    pending = list(graph)[::-1]
    while pending:
        if _picks_few(graph, pick := pending.pop()) and graph.only_user(graph.arguments(pick)[0]) is not None:
            steps = _steps_before(graph, pick)
            pending += _move_before(graph, pick, steps) if steps else _ask_fewer_queries(graph, pick)


def _picks_few(graph: Graph, var: Var) -> bool:
    """Whether it keeps a fixed number of entries of an axis of tokens, which has more."""
    operator = graph.operator(var)
    if operator not in ("take", "strided_slice") or not features_of(source := graph.arguments(var)[0]):
        return False
    picker, shape = graph.arguments(var)[1], ir.shape_of(source)
    if operator == "take" and isinstance(picker.ty, relax.TensorType) and graph.attributes(var).axis is not None:
        axis, kept = int(graph.attributes(var).axis) % len(shape), math.prod(ir.shape_of(picker))
    elif operator == "strided_slice" and len(picker.fields) == 1:
        axis = int(picker.fields[0]) % len(shape)
        kept = ir.shape_of(var)[axis]
    else:
        return False
    most = kept if isinstance(kept, int) else tvm.sym.Analyzer().const_int_bound(kept).max_value
    return axis < len(shape) - 1 and 0 < most < (shape[axis] if isinstance(shape[axis], int) else _LONG)


def _steps_before(graph: Graph, pick: Var) -> list[Var]:
    """The layers, chains and views that nothing else needs, in order."""
    steps: dict[Var, None] = {}
    for var in list(graph)[::-1] if _is_tokenwise(graph, graph.arguments(pick)[0]) else ():
        if graph.users(var) and graph.is_read_only_by(var, [pick, *steps]) and _is_tokenwise(graph, var):
            steps[var] = None
    return list(steps)[::-1] if any(graph.spec(step, Linear) for step in steps) else []


def _is_tokenwise(graph: Graph, var: Var) -> bool:
    """A grid that is fitted when running depends on all the tokens."""
    layer = graph.spec(var, IntegerLayer)
    if rounding := layer.rounding if layer else graph.spec(var, FakeQuantise):
        if not rounding.grid:
            return False
    if graph.spec(var, Linear) and graph.arguments(var)[0] in set(graph.inputs()):  # it may be a sparse matrix
        return False
    return bool(graph.spec(var, Linear) or graph.spec(var, Chain) or rounding) or only_regroups_tokens(graph, var)


def _move_before(graph: Graph, pick: Var, steps: list[Var]) -> list[Var]:
    """Returns the new picks, of what the steps read."""
    whole, picks = graph.arguments(pick)[0], []
    picked: dict[relax.Expr, relax.Expr] = {}

    def of_picked(tensor: relax.Expr) -> relax.Expr:
        tensor = ungrouped(graph, tensor)
        if tensor not in picked:
            rows = reshaped(graph, tensor, [*ir.shape_of(whole)[:-1], ir.shape_of(tensor)[-1]], pick)
            picked[tensor] = _picked_from(graph, pick, rows)
            picks.append(picked[tensor])
        return picked[tensor]

    for step in steps:
        if graph.spec(step, object):
            shape = [*ir.shape_of(pick)[:-1], ir.shape_of(step)[-1]]
            picked[step] = graph.emit(rebuilt(graph, step, list(map(of_picked, graph.arguments(step))), shape), pick)
    graph.replace(pick, relax.op.reshape(of_picked(whole), ir.shape_of(pick)))
    return picks


def _ask_fewer_queries(graph: Graph, pick: Var) -> list[Var]:
    """Returns the pick of the queries. Masked attention keeps them all, so that its padding can be left out."""
    whole = source = graph.arguments(pick)[0]
    while only_regroups_tokens(graph, source) and graph.only_user(graph.arguments(source)[0]) is not None:
        source = graph.arguments(source)[0]
    attention = graph.spec(source, Attention)
    if not attention or attention.masked or attention.query.rotated or attention.query.layout != "tokens":
        return []
    if not same_shape(ir.shape_of(whole), ir.shape_of(source)) or axes_of(graph, pick) != [1]:
        return []
    (query, *others), (batch, _, features) = graph.arguments(source), ir.shape_of(source)
    picked, count = _picked_from(graph, pick, query), simplified(math.prod(ir.shape_of(pick)[1:-1]))
    fewer = reshaped(graph, picked, [batch, count, attention.query.features], pick)
    result = graph.emit(ir.call(attention, [fewer, *others], float_tensor(batch, count, features)), pick)
    graph.replace(pick, relax.op.reshape(result, ir.shape_of(pick)))
    return [picked]


def _picked_from(graph: Graph, pick: Var, tensor: relax.Expr) -> Var:
    return graph.emit(rebuilt(graph, pick, [tensor, *tensors_of(graph, pick)[1:]], ()), pick, pick.name)
