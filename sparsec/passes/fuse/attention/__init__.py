"""Recognise attention in plain Relax, however its heads were split, scaled, masked and joined."""

import math
from collections.abc import Sequence

from tvm import relax

from sparsec import ir
from sparsec.ir import Size, shape_of
from sparsec.ops.attention import Attention
from sparsec.passes.fuse.attention.movement import Tracer
from sparsec.passes.fuse.attention.operands import OperandReader
from sparsec.passes.fuse.attention.roundings import split_roundings
from sparsec.passes.fuse.attention.scores import Scores, build_mask, find_scores, weighted_sum
from sparsec.passes.graph import Graph, Var, block_pass
from sparsec.passes.shapes import is_float_tensor, is_view, reshaped, same_shape, same_size, simplified


@block_pass
def fuse_attention(graph: Graph, rounds: bool = True) -> None:
    """`rounds` says whether the target's kernel can quantise its scores."""
    tracer = Tracer(graph)
    for var in graph:
        if graph.operator(var) == "nn.softmax" and is_float_tensor(var) and var.ty.ndim >= 2:
            _fuse(graph, tracer, var, rounds)


def _fuse(graph: Graph, tracer: Tracer, softmax: Var, rounds: bool) -> None:
    scores, use = find_scores(graph, softmax), weighted_sum(graph, softmax)
    parted = scores and use and split_roundings(graph, scores, softmax, use[0])
    if not use or not parted or (parted[1] and not rounds):
        return
    (product, zero_nan), (scores, grids) = use, parted
    (query, key), value = graph.arguments(scores.product), graph.arguments(product)[1]
    if min(tensor.ty.ndim for tensor in (query, key, value)) < 2:
        return
    *leading, queries, size = shape_of(product)
    depth = shape_of(query)[-1]
    if not (isinstance(size, int) and isinstance(depth, int) and size and depth):
        return
    if not same_size(math.prod(leading), math.prod(shape_of(scores.product)[:-2])):
        return
    batch, heads = _batch_and_heads(graph, scores, query)
    if not all(tracer.can_measure(batch, heads, *shape_of(tensor)[-2:]) for tensor in (query, key, value, product)):
        return
    joined = _joined_heads(graph, tracer, product, batch, heads)
    place = product if joined is None else joined
    reader = OperandReader(graph, tracer, batch, heads, place)
    operands = [
        reader.read(query, shape_of(scores.product)[:-2], is_query=True),
        reader.read(key, shape_of(scores.product)[:-2], is_key=True),
        reader.read(value, leading),
    ]
    mask = build_mask(graph, scores, batch, heads, place)
    scale = scores.scale * math.prod(operand.factor for operand in operands)
    query_heads, key_heads, value_heads = (operand.heads for operand in operands)
    spec = Attention(query_heads, key_heads, value_heads, scale, mask is not None, zero_nan, grids, scores.cap)
    arguments = [operand.tensor for operand in operands] + [table for operand in operands for table in operand.tables]
    arguments += [] if mask is None else [mask]
    result = graph.emit(ir.call(spec, arguments, relax.TensorType([batch, queries, heads * size], "float32")), place)
    if joined is None:
        split = reshaped(graph, result, [batch, queries, heads, size], place)
        result = graph.emit(relax.op.permute_dims(split, [0, 2, 1, 3]), place)
    graph.replace(place, relax.op.reshape(result, shape_of(place)))


def _batch_and_heads(graph: Graph, scores: Scores, query: relax.Expr) -> tuple[Size, int]:
    """Where the product has one axis for both, some tensor before it may still have them apart."""
    leading = shape_of(scores.product)[:-2]
    shapes: list[Sequence[Size]] = [leading, *(step.shape[:-2] for step in scores.steps)]
    while is_view(graph, query) or graph.operator(query) in ("multiply", "divide"):
        tail, query = shape_of(query)[-2:], graph.arguments(query)[0]
        shapes += [shape_of(query)[:-2]] if same_shape(shape_of(query)[-2:], tail) else []
    for shape in shapes:
        if len(shape) >= 2 and isinstance(shape[-1], int) and same_size(math.prod(shape), math.prod(leading)):
            return simplified(math.prod(shape[:-1])), shape[-1]
    return simplified(math.prod(leading)), 1


def _joined_heads(graph: Graph, tracer: Tracer, product: Var, batch: Size, heads: int) -> Var | None:
    """The last tensor after the product that holds it in the order [batch, query, head, feature]."""
    queries, size = shape_of(product)[-2:]
    sizes = tracer.measure([batch, heads, queries, size])
    b, h, t, d = tracer.samples(sizes)
    by_head, by_token = (((b * sizes[1] + h) * sizes[2] + t) * size + d, ((b * sizes[2] + t) * heads + h) * size + d)
    found, var = None, product
    while var is not None and (var is product or is_view(graph, var) or graph.operator(var) == "permute_dims"):
        places = (step.places for step in tracer.sources(var, by_token) if step.tensor.same_as(product))
        if any((place == by_head).all() for place in places):
            found = var
        var = graph.only_user(var)
    return found
