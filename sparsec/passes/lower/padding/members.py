"""Find a region: masked attention, and the operators around it that treat each token by itself."""

from collections.abc import Iterator, Mapping

from tvm import relax

from sparsec import ir
from sparsec.ops.attention import Attention
from sparsec.ops.quantised import FakeQuantise, IntegerLayer
from sparsec.passes.graph import Graph, Var
from sparsec.passes.lower.padding.exits import exits_of
from sparsec.passes.lower.padding.region import ASK, Obstacle, Region, follows_input
from sparsec.passes.shapes import is_view, same_size
from sparsec.passes.tokenwise import Tokens, argument_axes, shape_of, tensors_of
from sparsec.schedules.cpu.padding import HIDDEN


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
        if attention and attention.masked and follows_input(graph, graph.arguments(var)[-1]):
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
        region.exits += exits_of(graph, region, var, outputs, zero_outputs)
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
    by_sequence = same_size(ir.shape_of(mask)[0], batch) and follows_input(graph, mask)
    on_itself = same_size(ir.shape_of(mask)[-1], queries) and not same_size(queries, 1)
    return Tokens(batch, queries) if by_sequence and on_itself else None


def _same(first: Tokens, second: Tokens) -> bool:
    return same_size(first.batch, second.batch) and same_size(first.length, second.length)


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


def _check_roundings(graph: Graph, var: Var, asked: bool) -> None:
    layer = graph.spec(var, IntegerLayer)
    if (rounding := layer.rounding if layer else graph.spec(var, FakeQuantise)) and not (rounding.grid or asked):
        raise Obstacle(
            f"the file quantises dynamically, so hidden tokens move the others' scale. {ASK} skips them all the same"
        )
    attention = graph.spec(var, Attention)
    if attention and any(grid.zero_point * grid.scale < HIDDEN for grid in attention.grids.masked):
        raise Obstacle("the file rounds its masked scores to a range that is too narrow to hide a token")
