"""The parts that every fused attention operator is made of, written as an export would write them.

Tensors are [batch, heads, tokens, features] unless a docstring says otherwise.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import relax, te, tirx

from sparsec.errors import ModelError, UnsupportedError
from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.operators.creation import count_up
from sparsec.frontend.onnx.operators.products import plain_product, scaled, swap_last
from sparsec.frontend.onnx.operators.slicing import cut, join, part
from sparsec.frontend.onnx.sizes import product, same, spell, spell_shape
from sparsec.frontend.onnx.values import Value, dtype_of, symbolic
from sparsec.ir import Size
from sparsec.ops.cache import WRITE_CACHE


@dataclass(frozen=True)
class Attended:
    """The result, and each stage of the scores."""

    output: Value
    scaled: Value
    capped: Value
    masked: Value
    weights: Value


def attend(
    graph: Graph,
    query: Value,
    key: Value,
    value: Value,
    masks: Sequence[Value] = (),
    scale: float | None = None,
    cap: float = 0.0,
    sinks: Value | None = None,
) -> Attended:
    """The masks are added to the scores. `sinks` has a score for each head, which only joins softmax's sum."""
    batch, heads, tokens, features = graph.shape(query)
    if not scale:
        if not isinstance(features, int):
            raise UnsupportedError("needs a fixed head size, or else a scale. Fix the size with input_shapes")
        scale = max(features, 1) ** -0.5
    key, value = (_repeat_heads(graph, tensor, heads) for tensor in (key, value))
    masked = capped = scores = scaled(graph, plain_product(graph, query, swap_last(graph, key)), scale)
    if cap > 0:
        masked = capped = graph.apply("multiply", graph.apply("tanh", graph.apply("divide", scores, cap)), cap)
    if masks:
        masked = graph.apply("add", capped, total(graph, masks))
    if sinks is None:
        weights = graph.emit(relax.op.nn.softmax(graph.tensor(masked), -1))
    else:
        column = graph.broadcast_to(graph.reshape(sinks, [1, *graph.shape(sinks), 1, 1]), [batch, heads, tokens, 1])
        weights = graph.emit(relax.op.nn.softmax(graph.tensor(join(graph, [masked, column], 3)), -1))
        weights = part(graph, weights, 3, 0, graph.shape(masked)[3])
    return Attended(plain_product(graph, weights, value), scores, capped, masked, weights)


def total(graph: Graph, masks: Sequence[Value]) -> Value:
    return functools.reduce(functools.partial(graph.apply, "add"), masks)


def additive(graph: Graph, allowed: Value, filler: float = -np.inf, dtype: str = "float32") -> Value:
    return graph.apply("where", allowed, np.zeros((), dtype), filler)


def distances(graph: Graph, queries: Size, keys: Size, before: Value) -> Value:
    """How far back from each query each key lies, when `before` keys precede the first query."""
    positions = graph.apply("add", graph.reshape(count_up(graph, queries), [queries, 1]), before)
    return graph.apply("subtract", positions, count_up(graph, keys))


def scalar(size: Size) -> Value:
    return symbolic([size], ())


def per_sequence(graph: Graph, value: Value, batch: Size) -> Value:
    """From an integer for each sequence to int64 [batch, 1, 1, 1]."""
    shape = graph.shape(value)
    need = f"one length for each of {spell(batch)} sequences, but is given {spell_shape(shape)}"
    batch = graph.facts.unify(product(shape), batch, need)
    return graph.reshape(graph.cast(value, "int64"), [batch, 1, 1, 1])


def split_heads(graph: Graph, value: Value, heads: Size) -> Value:
    """From [batch, tokens, heads * features]. A tensor that has its heads already stays as it is."""
    shape = graph.shape(value)
    if len(shape) == 4:
        return value
    if len(shape) != 3:
        raise ModelError(f"needs a tensor of rank 3 or 4, but is given {spell_shape(shape)}")
    graph.facts.require(heads >= 1, "at least one head")
    graph.facts.unify(shape[2] % heads, 0, f"{spell(shape[2])} features to divide into {spell(heads)} heads")
    return graph.transpose(graph.reshape(value, [*shape[:2], heads, shape[2] // heads]), [0, 2, 1, 3])


def merge_heads(graph: Graph, value: Value) -> Value:
    batch, heads, tokens, features = graph.shape(value)
    return graph.reshape(graph.transpose(value, [0, 2, 1, 3]), [batch, tokens, heads * features])


def after(graph: Graph, past: Value | None, new: Value) -> Value:
    return new if past is None else join(graph, [past, new], 2)


def written(graph: Graph, past: Value, new: Value, starts: Value, length: Size) -> relax.Expr:
    """A cache of this length: each sequence's past up to its start, then the new tokens, then zeros."""
    batch, heads, _, features = graph.shape(new)
    past = graph.expect(past, [batch, heads, graph.shape(past)[2], features], "a cache")

    def element(index: list[tirx.Expr], past: te.Tensor, new: te.Tensor, starts: te.Tensor) -> tirx.Expr:
        at, zero = index[2] - starts(index[0], 0, 0, 0), tirx.const(0, dtype_of(cache))
        fresh = tirx.if_then_else(tirx.And(at >= 0, at < new.shape[2]), new(*index[:2], at, index[3]), zero)
        return tirx.if_then_else(tirx.And(at < 0, index[2] < past.shape[2]), past(*index), fresh)

    cache, shape = graph.tensor(new), graph.settle([batch, heads, length, features])
    return graph.generate(WRITE_CACHE, shape, element, graph.tensor(past), cache, graph.tensor(starts))


def rotate(graph: Graph, value: Value, cosines: Value, sines: Value, interleaved: bool) -> Value:
    """Rotary position embedding of the first features. The tables are [batch, tokens, half of those features]."""
    shape, half = graph.shape(value), graph.shape(cosines)[-1]
    graph.facts.require(2 * half <= shape[3], f"at most {spell(shape[3])} features to rotate")

    def widened(first: Value, second: Value) -> Value:
        leading = graph.shape(first)[:-1]
        if interleaved:
            first, second = (graph.reshape(side, [*leading, half, 1]) for side in (first, second))
        return graph.reshape(join(graph, [first, second], -1), [*leading, 2 * half])

    cosines, sines = (graph.reshape(t, [graph.shape(t)[0], 1, *graph.shape(t)[1:]]) for t in (cosines, sines))
    steps = [1, 1, 1, 2 if interleaved else 1]
    real, imaginary = (
        cut(graph, value, [0, 0, 0, start], [*shape[:3], half], steps) for start in (0, 1 if interleaved else half)
    )
    straight = graph.apply("multiply", part(graph, value, 3, 0, 2 * half), widened(cosines, cosines))
    turned = graph.apply("multiply", widened(graph.apply("negative", imaginary), real), widened(sines, sines))
    result = graph.apply("add", straight, turned)
    rest = graph.facts.simplify(shape[3] - 2 * half)
    return result if same(rest, 0) else join(graph, [result, part(graph, value, 3, 2 * half, rest)], 3)


def _repeat_heads(graph: Graph, value: Value, heads: Size) -> Value:
    batch, own, *rest = graph.shape(value)
    if same(own, heads):
        return value
    graph.facts.unify(heads % own, 0, f"its {spell(heads)} query heads to divide by its {spell(own)} key heads")
    repeated = graph.broadcast_to(graph.reshape(value, [batch, own, 1, *rest]), [batch, own, heads // own, *rest])
    return graph.reshape(repeated, [batch, heads, *rest])
