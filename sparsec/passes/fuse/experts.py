"""Compute each expert of a mixture only for the tokens that are routed to it.

An export with static shapes runs every expert on every token, and multiplies each result by a gate that is zero for
most. Here the tokens whose gate is not zero are gathered first, so an expert that gets none is not even read.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
from tvm import relax, tirx

from sparsec import ir
from sparsec.ops import Chain, Linear
from sparsec.ops.weights import ROUTED
from sparsec.passes.gates import selects
from sparsec.passes.graph import Graph, Var, block_pass
from sparsec.passes.lower.kernel_calls import kernel_call
from sparsec.passes.shapes import (
    features_of,
    float_tensor,
    only_regroups_tokens,
    reshaped,
    same_shape,
    same_size,
    tokens_of,
    ungrouped,
)
from sparsec.passes.tokenwise import ELEMENTWISE, axes_of, rebuilt, tensors_of
from sparsec.schedules.cpu.few_tokens import routing


@dataclass(frozen=True)
class _Expert:
    product: Var  # of its result and its gate
    result: relax.Expr
    gate: relax.Expr
    steps: Sequence[Var]  # operators on each token by itself that nothing else needs, in order
    inputs: frozenset[relax.Expr]


@block_pass
def route_experts(graph: Graph) -> None:
    """After selection, so that the formats suit the number of tokens that the whole mixture gets."""
    for var in graph:
        _gate_before_stacking(graph, var)
    order = list(graph)
    experts = [expert for var in order if (expert := _find_expert(graph, var, order))]
    readers = Counter(tensor for expert in experts for tensor in expert.inputs)
    for expert in experts:
        if any(readers[tensor] > 1 for tensor in expert.inputs):
            _route(graph, expert)


def _gate_before_stacking(graph: Graph, var: Var) -> None:
    """Where the experts' results are stacked and then multiplied by all the gates, multiply each by its own."""
    for stacked, gates in permutations(graph.arguments(var)) if graph.operator(var) == "multiply" else ():
        if graph.operator(stacked) != "concat" or not features_of(stacked) or features_of(gates) != 1:
            continue
        listed, axis = graph.arguments(stacked)[0], int(graph.attributes(stacked).axis) % stacked.ty.ndim
        parts = list(listed.fields) if isinstance(listed, relax.Tuple) else []
        of_experts = all(graph.spec(ungrouped(graph, part), Linear) and ir.shape_of(part)[axis] == 1 for part in parts)
        fits = axis < stacked.ty.ndim - 1 and same_shape(ir.shape_of(gates)[:-1], ir.shape_of(stacked)[:-1])
        if parts and of_experts and fits and selects(graph, gates):
            own = (graph.emit(relax.op.take(gates, ir.constant(np.array([at])), axis), var) for at in range(len(parts)))
            gated = [graph.emit(relax.op.multiply(part, gate), var) for part, gate in zip(parts, own, strict=True)]
            graph.replace(var, relax.op.concat(gated, axis))
            return


def _find_expert(graph: Graph, var: Var, order: Sequence[Var]) -> _Expert | None:
    if graph.operator(var) != "multiply" or not features_of(var):
        return None
    for result, gate in permutations(graph.arguments(var)):
        is_gate = features_of(gate) == 1 and same_shape([tokens_of(gate)], [tokens_of(var)])
        if not is_gate or not same_shape(ir.shape_of(result), ir.shape_of(var)) or not selects(graph, gate):
            continue
        steps: dict[Var, None] = {}
        for step in order[: order.index(var)][::-1]:
            private = graph.users(step) and graph.is_read_only_by(step, [var, *steps]) and not step.same_as(gate)
            if private and _is_tokenwise(graph, step) and (step.same_as(result) or var not in graph.users(step)):
                steps[step] = None
        if result in steps and any(graph.spec(step, Linear) for step in steps):
            sources = (source for step in steps for source in _tensors(graph, step) if source not in steps)
            return _Expert(var, result, gate, list(steps)[::-1], frozenset(_whole(graph, x) for x in sources))
    return None


def _whole(graph: Graph, tensor: relax.Expr) -> relax.Expr:
    """Experts may each read their own part of one tensor."""
    tensor = ungrouped(graph, tensor)
    is_part = graph.operator(tensor) == "take" and ir.array_of(graph.arguments(tensor)[1]) is not None
    return graph.arguments(tensor)[0] if is_part else tensor


def _is_tokenwise(graph: Graph, var: Var) -> bool:
    """An integer layer may fit its grid to all the tokens."""
    layer = graph.spec(var, Linear)
    plain = type(layer) is Linear and not layer.sparse_input
    if plain or graph.spec(var, Chain) is not None or only_regroups_tokens(graph, var):
        return True
    operator = graph.operator(var)
    cuts_features = operator == "strided_slice" and axes_of(graph, var) == [var.ty.ndim - 1]
    if not features_of(var) or var.ty.ndim < 2 or not (cuts_features or operator in ELEMENTWISE - {"broadcast_to"}):
        return False
    tensors = _tensors(graph, var)
    return bool(tensors) and all(features_of(x) and same_size(tokens_of(x), tokens_of(var)) for x in tensors)


def _tensors(graph: Graph, step: Var) -> list[relax.Expr]:
    """Those that differ from token to token."""
    return [x for x in tensors_of(graph, step) if ir.array_of(x) is None or tokens_of(x) != 1]


def _route(graph: Graph, expert: _Expert) -> None:
    place, tokens = expert.product, tokens_of(expert.product)

    def call(kernel: tirx.PrimFunc, tensors: Sequence[relax.Expr], result: relax.Type) -> relax.Call:
        return kernel_call(graph, kernel, [tokens, *tensors], result)

    ranks = graph.emit(call(routing.rank_tokens(), [expert.gate], relax.TensorType([tokens + 1], "int64")), place)
    count = graph.measure(
        graph.emit(call(routing.count_tokens(), [ranks], relax.TensorType([1], "int64")), place), place
    )
    routed: dict[relax.Expr, relax.Expr] = {}

    def of_routed(tensor: relax.Expr) -> relax.Expr:
        tensor = ungrouped(graph, tensor)
        if tensor not in routed:
            features = int(ir.shape_of(tensor)[-1])
            gathered = call(routing.gather_tokens(features), [ranks, tensor], float_tensor(count, features))
            routed[tensor] = graph.emit(gathered, place)
        return routed[tensor]

    for step in expert.steps:
        if spec := graph.spec(step, object):
            if isinstance(spec, Linear) and spec.plan:
                spec = replace(spec, plan=replace(spec.plan, reason=f"{spec.plan.reason}; {ROUTED}"))
            arguments = [of_routed(tensor) for tensor in graph.arguments(step)]
            routed[step] = graph.emit(ir.call(spec, arguments, float_tensor(count, ir.shape_of(step)[-1])), place)
        elif not only_regroups_tokens(graph, step):
            leading, varying = [*[1] * (step.ty.ndim - 2), count], set(_tensors(graph, step))
            tensors = [
                reshaped(graph, of_routed(x), [*leading, ir.shape_of(x)[-1]], place) if x in varying else x
                for x in tensors_of(graph, step)
            ]
            result = graph.emit(rebuilt(graph, step, tensors, ()), place)
            routed[step] = reshaped(graph, result, [count, ir.shape_of(step)[-1]], place)
    scatter = routing.scatter_tokens(int(ir.shape_of(place)[-1]))
    graph.replace(place, call(scatter, [ranks, expert.gate, of_routed(expert.result)], place.ty))
