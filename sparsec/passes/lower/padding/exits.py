"""Tell which tokens of a region's result are needed by what reads it."""

from collections.abc import Mapping
from itertools import permutations

import tvm
from tvm import relax

from sparsec.epilogues import Gate
from sparsec.ops import Chain, Layer, Linear
from sparsec.ops.attention import Attention
from sparsec.passes.graph import Graph, Var
from sparsec.passes.lower.padding.region import ASK, Exit, Obstacle, Region, follows_input
from sparsec.passes.shapes import filled_with, is_view, same_size
from sparsec.passes.tokenwise import axes_of, shape_of, tensors_of


def exits_of(graph: Graph, region: Region, var: Var, outputs: Mapping[Var, object], zero_outputs: bool) -> list[Exit]:
    if graph.is_read_only_by(var, region.axes):
        return []
    if blank := _blank(graph, region, var):
        return [blank]
    exits, outside = [], [user for user in graph.users(var) if user not in region.axes]
    for reader in outside:
        if way := _picked(graph, region, var, reader) or _weighted(graph, region, var, reader):
            exits.append(way)
        elif reader not in outputs or not isinstance(graph.value(reader), relax.Tuple):
            raise Obstacle(f"{_describe(graph, reader)} reads the hidden tokens too")
    if len(exits) < len(outside) or not graph.is_read_only_by(var, graph.users(var)):
        if var not in outputs:
            raise Obstacle("a branch or a loop reads the hidden tokens too")
        if not zero_outputs:
            raise Obstacle(f"an output has values for the hidden tokens. {ASK} skips them, and gives zeros there")
        exits.append(Exit(var, "shown"))
    return exits


def _describe(graph: Graph, var: Var) -> str:
    if layer := graph.spec(var, Layer):
        return f"the layer {layer.origin.name!r}"
    operator = "other attention" if graph.spec(var, Attention) else graph.operator(var)
    return "another operator" if not operator or operator.startswith("call_") else f"its {operator.removeprefix('nn.')}"


def _picked(graph: Graph, region: Region, var: Var, reader: Var) -> Exit | None:
    """Such as the first token, or each sequence's last."""
    operator, axis = graph.operator(reader), region.axes[var]
    if operator not in ("take", "gather_elements", "gather_nd", "strided_slice"):
        return None
    data, *indices = tensors_of(graph, reader)
    if not data.same_as(var) or region.later.intersection(indices):
        return None
    picks = graph.attributes(reader).batch_dims <= axis if operator == "gather_nd" else axis in axes_of(graph, reader)
    if picks and operator == "strided_slice":
        size = shape_of(reader)[axis]
        picks = isinstance(size, int) or tvm.sym.Analyzer().const_int_bound(size).max_value < 1 << 31
    return Exit(var, "picked", reader) if picks else None


def _weighted(graph: Graph, region: Region, var: Var, reader: Var) -> Exit | None:
    """A product that sums over the tokens, with weights that are known beforehand."""
    if graph.operator(reader) != "matmul":
        return None
    (left, right), rank = graph.arguments(reader), var.ty.ndim
    weights, own, theirs = (left, rank - 2, rank - 1) if right.same_as(var) else (right, rank - 1, rank - 2)
    if region.axes[var] != own or weights.ty.ndim != rank or not _is_mask(graph, region, weights):
        return None
    fits = region.tokens.lie_on(shape_of(weights), theirs)
    return Exit(var, "nonzero", reader, weights, weights, theirs) if fits else None


def _blank(graph: Graph, region: Region, var: Var) -> Exit | None:
    """A tensor that a mask has been multiplied into, or in which one has chosen a constant."""
    step = var
    while step in region.axes:
        operator, tensors, axis = graph.operator(step), tensors_of(graph, step), region.axes[step]
        gates = tensors if operator == "multiply" else []
        spec = graph.spec(step, Linear) or graph.spec(step, Chain)
        if spec and spec.epilogue and isinstance(spec.epilogue[-1], Gate):
            gates = tensors[-1:] if len(spec.epilogue) > 1 or isinstance(spec, Linear) else tensors
        for gate in gates:
            if _is_mask(graph, region, gate) and _varies(gate, step, axis):
                return Exit(var, "nonzero", None, gate, step, axis)
        if operator == "where" and _is_mask(graph, region, tensors[0]) and _varies(tensors[0], step, axis):
            for kept, other in permutations((1, 2)):
                filler = filled_with(graph, tensors[other])
                if filler is not None and (filler == 0 or step.same_as(var)):
                    return Exit(var, "nonzero" if kept == 1 else "zero", None, tensors[0], step, axis, filler)
        if not (is_view(graph, step) or operator in ("multiply", "divide", "permute_dims", "astype")):
            return None
        step = tensors[-1] if operator == "multiply" and tensors[0] not in region.axes else tensors[0]
    return None


def _is_mask(graph: Graph, region: Region, tensor: relax.Expr) -> bool:
    return tensor not in region.later and follows_input(graph, tensor)


def _varies(flags: relax.Expr, whole: relax.Expr, axis: int) -> bool:
    at = axis - whole.ty.ndim
    return -at <= flags.ty.ndim and not same_size(shape_of(flags)[at], 1)
