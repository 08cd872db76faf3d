"""Find the operators that can run on a batch's real tokens alone, and all that reads their results."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import permutations
from typing import Literal

import numpy as np
import tvm
from tvm import relax

from sparsec import ir
from sparsec.epilogues import Gate
from sparsec.ops import Chain, Layer, Linear
from sparsec.ops.attention import Attention
from sparsec.ops.quantised import FakeQuantise, IntegerLayer
from sparsec.passes.graph import Graph, Var
from sparsec.passes.shapes import is_view, same_size
from sparsec.passes.tokenwise import Tokens, argument_axes, axes_of, shape_of, tensors_of
from sparsec.schedules.cpu.padding import HIDDEN

_ASK = "skip_padding=True (--skip-padding)"


class Obstacle(Exception):
    """Why padding must be computed, as a clause."""


@dataclass(frozen=True, eq=False)
class Exit:
    """A result that leaves the region, and what tells which of its tokens are needed.

    "picked": `reader` gathers some. "nonzero" and "zero": those where `flags` is so, the others being `filler`.
    "shown": it is an output, for those that the mask does not hide.
    """

    var: Var
    kind: Literal["picked", "nonzero", "zero", "shown"]
    reader: Var | None = None  # None for all its readers
    flags: relax.Expr | None = None  # it broadcasts to `flagged`, whose token axis is `axis`
    flagged: relax.Expr | None = None
    axis: int = 0
    filler: float = 0.0


@dataclass
class Region:
    tokens: Tokens
    axes: dict[Var, int] = field(default_factory=dict)  # the token axis of each member
    masks: dict[relax.Expr, None] = field(default_factory=dict)
    exits: list[Exit] = field(default_factory=list)
    later: set[Var] = field(default_factory=set)  # the members, and all that must wait for one


def batches_of(graph: Graph) -> Iterator[Tokens]:
    """Those that some self-attention has a padding mask for, each once."""
    seen: list[Tokens] = []
    for var in graph:
        if (tokens := _batch_of(graph, var)) and not any(_same(tokens, other) for other in seen):
            seen.append(tokens)
            yield tokens


def other_attention(graph: Graph) -> Obstacle | None:
    """Why attention that may have a padding mask has given no batch."""
    for var in graph:
        attention, shape = graph.spec(var, Attention), shape_of(var)
        if attention and attention.masked and _follows_input(graph, graph.arguments(var)[-1]):
            return Obstacle("its attention reads a cache or another sequence, or has one mask for all sequences")
        if graph.operator(var) == "nn.softmax" and len(shape) > 2 and same_size(*shape[-2:]):
            return Obstacle("its attention is not fused into one kernel")
    return None


def find_region(graph: Graph, tokens: Tokens, outputs: Mapping[Var, object], zero_outputs: bool) -> Region:
    """Raises `Obstacle` if an output can depend on hidden tokens, unless only through their own rows of it."""
    region = Region(tokens)
    _grow_forward(graph, region)
    _find_later(graph, region)
    if region.later & region.masks.keys():
        raise Obstacle("an attention mask is computed from the layers' own results")
    for var in list(region.axes):
        region.exits += _exits(graph, region, var, outputs, zero_outputs)
    _grow_backward(graph, region)
    _find_later(graph, region)
    for var in region.axes:
        _check_roundings(graph, var, zero_outputs)
    return region


def _batch_of(graph: Graph, var: Var) -> Tokens | None:
    attention = graph.spec(var, Attention)
    if not attention or not attention.masked or any(heads.layout == "cache" for heads in attention.operands):
        return None
    (batch, queries, _), mask = ir.shape_of(var), graph.arguments(var)[-1]
    by_sequence = same_size(ir.shape_of(mask)[0], batch) and _follows_input(graph, mask)
    on_itself = same_size(ir.shape_of(mask)[-1], queries) and not same_size(queries, 1)
    return Tokens(batch, queries) if by_sequence and on_itself else None


def _same(first: Tokens, second: Tokens) -> bool:
    return same_size(first.batch, second.batch) and same_size(first.length, second.length)


def _follows_input(graph: Graph, tensor: relax.Expr) -> bool:
    """Whether it depends on the values of an input, and not only on sizes."""
    inputs, seen, pending = set(graph.inputs()), set(), [tensor]
    while pending:
        if (var := pending.pop()) in inputs:
            return True
        if var not in seen and (value := graph.value(var)) is not None:
            seen.add(var)
            pending.extend(relax.analysis.free_vars(value))
    return False


def _grow_forward(graph: Graph, region: Region) -> None:
    for var in graph:
        if graph.spec(var, Attention):
            if (own := _batch_of(graph, var)) and _same(own, region.tokens) and _agrees(graph, region, var, 1):
                region.axes[var], region.masks[graph.arguments(var)[-1]] = 1, None
        elif any(tensor in region.axes for tensor in tensors_of(graph, var)):
            for axis in range(len(shape_of(var))):
                if _agrees(graph, region, var, axis):
                    region.axes[var] = axis
                    break


def _agrees(graph: Graph, region: Region, var: Var, axis: int) -> bool:
    """Whether it can have its tokens on this axis, given where the members among its arguments have theirs."""
    axes = argument_axes(graph, var, axis, region.tokens)
    pairs = zip(tensors_of(graph, var), axes or (), strict=False)
    return axes is not None and all(
        region.axes[tensor] == own and not _gains_axes(graph, var, tensor)
        for tensor, own in pairs
        if tensor in region.axes
    )


def _gains_axes(graph: Graph, var: Var, tensor: relax.Expr) -> bool:
    """By broadcasting, which renumbers them."""
    renumbers = is_view(graph, var) or graph.operator(var) == "take" or graph.spec(var, Attention) is not None
    return not renumbers and len(shape_of(tensor)) < len(shape_of(var))


def _grow_backward(graph: Graph, region: Region) -> None:
    """Take in what only members read, such as the embeddings."""
    guides = {*region.masks, *(way.flags for way in region.exits)}
    for var in list(graph)[::-1]:
        users = graph.users(var)
        if var in region.later or var in guides or not users or not graph.is_read_only_by(var, region.axes):
            continue
        asked = {
            None if _gains_axes(graph, user, var) else own
            for user in users
            for tensor, own in zip(
                tensors_of(graph, user), argument_axes(graph, user, region.axes[user], region.tokens) or (), strict=True
            )
            if tensor.same_as(var)
        }
        axis = asked.pop() if len(asked) == 1 else None
        if axis is not None and not graph.spec(var, Attention) and _agrees(graph, region, var, axis):
            region.axes[var] = axis


def _find_later(graph: Graph, region: Region) -> None:
    """Anything after a size that is measured from a member may use that size."""
    measured = False
    for var in graph:
        if measured or var in region.axes or var in region.later:
            region.later.update((var, *graph.users(var)))
            measured |= graph.value(var) is None


def _exits(graph: Graph, region: Region, var: Var, outputs: Mapping[Var, object], zero_outputs: bool) -> list[Exit]:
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
            raise Obstacle(f"an output has values for the hidden tokens. {_ASK} skips them, and gives zeros there")
        exits.append(Exit(var, "shown"))
    return exits


def _describe(graph: Graph, var: Var) -> str:
    if layer := graph.spec(var, Layer):
        return f"the layer {layer.origin.name!r}"
    operator = "attention" if graph.spec(var, Attention) else graph.operator(var)
    return "another operator" if not operator or operator.startswith("call_") else f"a {operator.removeprefix('nn.')}"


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
                filler = _constant(graph, tensors[other])
                if filler is not None and (filler == 0 or step.same_as(var)):
                    return Exit(var, "nonzero" if kept == 1 else "zero", None, tensors[0], step, axis, filler)
        if not (is_view(graph, step) or operator in ("multiply", "divide", "permute_dims", "astype")):
            return None
        step = tensors[-1] if operator == "multiply" and tensors[0] not in region.axes else tensors[0]
    return None


def _is_mask(graph: Graph, region: Region, tensor: relax.Expr) -> bool:
    return tensor not in region.later and _follows_input(graph, tensor)


def _varies(flags: relax.Expr, whole: relax.Expr, axis: int) -> bool:
    at = axis - whole.ty.ndim
    return -at <= flags.ty.ndim and not same_size(shape_of(flags)[at], 1)


def _constant(graph: Graph, tensor: relax.Expr) -> float | None:
    while graph.operator(tensor) == "broadcast_to":
        tensor = graph.arguments(tensor)[0]
    array = ir.array_of(tensor)
    return float(array.flat[0]) if array is not None and np.unique(array).size == 1 else None


def _check_roundings(graph: Graph, var: Var, asked: bool) -> None:
    layer = graph.spec(var, IntegerLayer)
    if (rounding := layer.rounding if layer else graph.spec(var, FakeQuantise)) and not (rounding.grid or asked):
        raise Obstacle(
            f"the file quantises dynamically, so hidden tokens move the others' scale. {_ASK} skips them all the same"
        )
    attention = graph.spec(var, Attention)
    if attention and any(grid.zero_point * grid.scale < HIDDEN for grid in attention.grids.masked):
        raise Obstacle("the file rounds its masked scores to a range that is too narrow to hide a token")
