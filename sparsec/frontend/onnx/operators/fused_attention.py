"""The attention operators that onnxruntime's optimisers write."""

import numpy as np

from sparsec.errors import ModelError, UnsupportedError
from sparsec.frontend.onnx import heads
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.operators.creation import count_up
from sparsec.frontend.onnx.operators.normalisation import rms_norm
from sparsec.frontend.onnx.operators.products import multiply
from sparsec.frontend.onnx.operators.slicing import join, part, pieces
from sparsec.frontend.onnx.registry import MICROSOFT, operator
from sparsec.frontend.onnx.sizes import any_of, choose, equal, most, product, same, spell, spell_shape
from sparsec.frontend.onnx.values import Value
from sparsec.ir import Size


@operator("Attention", domain=MICROSOFT)
def attention(node: Node) -> Value:
    projected = node.plus(multiply(node, node.value(0), node.value(1)), 2)
    return attend_projected(node, projected, node.optional(3), node.optional(4), node.optional(5))


def attend_projected(node: Node, projected: Value, mask: Value, past: Value, bias: Value = None) -> Value:
    """The output and the cache of an Attention node, given its queries, keys and values side by side."""
    graph, count = node.graph, node.attribute("num_heads")
    _refuse(node, "do_rotary", "past_present_share_buffer")
    widths = node.attribute("qkv_hidden_sizes", None) or [graph.shape(projected)[-1] // 3] * 3
    query, key, value = (heads.split_heads(graph, piece, count) for piece in pieces(graph, projected, 2, widths))
    if past is not None:
        pasts = [graph.reshape(half, graph.shape(past)[1:]) for half in pieces(graph, past, 0, [1, 1])]
        key, value = heads.after(graph, pasts[0], key), heads.after(graph, pasts[1], value)
    before = graph.facts.simplify(graph.shape(key)[2] - graph.shape(query)[2])
    output = heads.merge_heads(graph, _attend(node, query, key, value, mask, bias, before).output)
    if not node.wants(1):
        return output
    return output, join(graph, [graph.reshape(half, [1, *graph.shape(half)]) for half in (key, value)], 0)


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(node: Node) -> Value:
    graph, count = node.graph, node.attribute("num_heads")
    if node.has(8) or node.has(9):
        raise UnsupportedError("shares one buffer between its past and its present, which sparsec cannot do")
    operands = [piece for index in range(3) if node.has(index) for piece in _unpacked(node, node.value(index))]
    if len(operands) != 3:
        raise ModelError("needs a query, a key and a value")
    if node.has(3):
        width = graph.shape(operands[0])[2]
        biases = pieces(graph, node.value(3), 0, [width, width, node.shape(3)[0] - 2 * width])
        # Keys and values that have their heads come from a cache, with the bias already added.
        pairs = zip(operands, biases, strict=True)
        operands = [x if len(graph.shape(x)) == 4 else graph.apply("add", x, bias) for x, bias in pairs]
    query, key, value = (heads.split_heads(graph, operand, count) for operand in operands)
    key, value = heads.after(graph, node.optional(6), key), heads.after(graph, node.optional(7), value)
    before = node.shape(6)[2] if node.has(6) else 0
    attended = _attend(node, query, key, value, node.optional(4), node.optional(5), before)
    return heads.merge_heads(graph, attended.output), key, value, attended.masked


def _unpacked(node: Node, value: Value) -> list[Value]:
    """[batch, tokens, heads, count, features] holds `count` operands."""
    graph, shape = node.graph, node.graph.shape(value)
    if len(shape) != 5:
        return [value]
    graph.facts.require(shape[3] in (2, 3), "two or three packed operands")
    return [graph.reshape(x, [*shape[:2], shape[2] * shape[4]]) for x in pieces(graph, value, 3, [1] * shape[3])]


def _attend(
    node: Node, query: Value, key: Value, value: Value, mask: Value, bias: Value, before: Size
) -> heads.Attended:
    """`before` keys precede the first query."""
    graph = node.graph
    (batch, _, queries, _), keys = graph.shape(query), graph.shape(key)[2]
    masks = [] if bias is None else [bias]
    if mask is not None:
        filler = node.attribute("mask_filter_value", -10000.0)
        masks.append(heads.additive(graph, _unpadded(node, mask, batch, keys), filler))
    if node.attribute("unidirectional", 0) and not same(queries, 1):
        allowed = graph.apply("greater_equal", heads.distances(graph, queries, keys, heads.scalar(before)), 0)
        if not same(graph.facts.simplify(keys - queries - before), 0):  # onnxruntime hides no key from the last query
            rows = graph.reshape(count_up(graph, queries), [queries, 1])
            allowed = graph.apply("logical_or", allowed, graph.apply("equal", rows, heads.scalar(queries - 1)))
        masks.append(heads.additive(graph, allowed))
    return heads.attend(graph, query, key, value, masks, node.attribute("scale", None))


def _unpadded(node: Node, mask: Value, batch: Size, keys: Size) -> Value:
    """From flags for the keys, or from the sequences' ends, which their starts may follow."""
    graph, shape = node.graph, node.graph.shape(mask)
    if len(shape) in (2, 3):
        return graph.apply("greater", graph.reshape(mask, [shape[0], 1, product(shape[1:-1]), shape[-1]]), 0)
    if len(shape) != 1:
        raise UnsupportedError(f"has a mask of {spell_shape(shape)}, and sparsec knows those of rank 1 to 3")
    positions, size = count_up(graph, keys), shape[0]
    kinds = [equal(size, count) for count in (batch, 2 * batch, 3 * batch + 2)]
    graph.facts.require(any_of(kinds), f"a mask of 1, 2 or 3 entries for each of {spell(batch)} sequences")
    ends = heads.per_sequence(graph, part(graph, mask, 0, 0, batch), batch)
    before_end, has_starts = graph.apply("less", positions, ends), graph.facts.decide(kinds[1])
    if has_starts is False:  # the offsets that follow in a mask of 3 * batch + 2 are for packed inputs on a GPU
        return before_end
    starts = heads.per_sequence(graph, part(graph, mask, 0, size - batch, batch), batch)
    starts = graph.apply("multiply", starts, heads.scalar(choose(has_starts, 1, 0)))
    return graph.apply("logical_and", before_end, graph.apply("less_equal", starts, positions))


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(node: Node) -> Value:
    """Each sequence has its own length, and its new tokens follow its own past in the cache."""
    graph = node.graph
    _refuse(node, "sliding_window_cache", "qk_output")
    if any(node.has(index) for index in (12, 13, 16)):
        raise UnsupportedError("has a quantised cache or query_seqlens, which sparsec cannot compile")
    query, key, value = _grouped_operands(node)
    batch, _, tokens, _ = graph.shape(query)
    lengths = graph.apply("add", heads.per_sequence(graph, node.value(5), batch), 1)
    # A layer that shares another's cache brings no keys of its own.
    (longest,), fresh = node.sizes(6), graph.shape(key)[2]
    graph.facts.require(any_of([equal(fresh, tokens), equal(fresh, 0)]), "a key for each query, or none")
    starts, ends = (
        graph.apply("maximum", graph.apply("subtract", lengths, heads.scalar(count)), 0) for count in (tokens, fresh)
    )
    if node.attribute("do_rotary", 0):
        positions = _positions(node, starts, tokens, longest)
        tables = [node.convert("Gather", node.value(index), positions) for index in (7, 8)]
        interleaved = bool(node.attribute("rotary_interleaved", 0))
        query = heads.rotate(graph, query, tables[0], tables[1], interleaved)
        if not same(fresh, 0):
            cosines, sines = (part(graph, table, 1, 0, fresh) for table in tables)
            key = heads.rotate(graph, key, cosines, sines, interleaved)
    if node.has(3):
        room = most(longest, node.shape(3)[2])
        key, value = (heads.written(graph, node.value(i), new, ends, room) for i, new in ((3, key), (4, value)))
    else:
        longest = graph.shape(key)[2]
    used = [part(graph, cache, 2, 0, longest) for cache in (key, value)]
    masks = [_visible(node, tokens, graph.shape(used[0])[2], starts, lengths)]
    if node.has(10):
        masks.append(node.value(10))
    sinks = node.optional(11, np.zeros(1, np.float32) if node.attribute("smooth_softmax", 0) == 1 else None)
    scale, cap = node.attribute("scale", None), node.attribute("softcap", 0.0)
    output = heads.attend(graph, query, used[0], used[1], masks, scale, cap, sinks).output
    output = heads.merge_heads(graph, output)
    if (window := node.attribute("local_window_size", -1)) >= 0 and not same(tokens, 1):
        # A prompt's padding gives zeros once its window has left the last real key.
        reach = graph.reshape(graph.apply("add", graph.apply("subtract", lengths, starts), window - 1), [batch, 1, 1])
        sees = graph.apply("less", graph.reshape(count_up(graph, tokens), [tokens, 1]), reach)
        output = graph.apply("where", sees, output, 0)
    return output, key, value


def _positions(node: Node, starts: Value, tokens: Size, longest: Size) -> Value:
    """As [batch, tokens]. A first prompt counts up from the first of its position_ids, and ignores the others."""
    graph, batch = node.graph, node.shape(0)[0]
    steps = count_up(graph, tokens)
    if not node.has(9):
        return graph.apply("add", graph.reshape(starts, [batch, 1]), steps)
    given = graph.reshape(node.value(9), [product(node.shape(9))])
    graph.facts.require(graph.shape(given)[0] >= batch * tokens, "a position for each token")
    is_prompt = graph.apply("equal", heads.scalar(tokens), heads.scalar(longest))
    each = graph.reshape(part(graph, given, 0, 0, batch * tokens), [batch, tokens])
    return graph.apply("where", is_prompt, graph.apply("add", part(graph, given, 0, 0, 1), steps), each)


def _grouped_operands(node: Node) -> list[Value]:
    graph = node.graph
    counts = [node.attribute(name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    if node.has(1):
        operands = [node.value(index) for index in range(3)]
    else:
        features = node.shape(0)[2] // sum(counts)
        operands = pieces(graph, node.value(0), 2, [count * features for count in counts])
    operands = [heads.split_heads(graph, *pair) for pair in zip(operands, counts, strict=True)]
    for index, name in enumerate("qk"):
        if node.has(14 + index):
            epsilon = node.attribute(f"{name}_norm_epsilon", node.attribute("qk_norm_epsilon", 1e-6))
            operands[index] = rms_norm(graph, operands[index], node.value(14 + index), 3, epsilon)
    return operands


def _visible(node: Node, queries: Size, keys: Size, starts: Value, lengths: Value) -> Value:
    graph = node.graph
    allowed = graph.apply("less", count_up(graph, keys), lengths)
    behind = heads.distances(graph, queries, keys, starts)
    if node.attribute("causal", 1):
        allowed = graph.apply("logical_and", allowed, graph.apply("greater_equal", behind, 0))
    if (window := node.attribute("local_window_size", -1)) >= 0:
        allowed = graph.apply("logical_and", allowed, graph.apply("less", behind, window))
    return heads.additive(graph, allowed, float(np.finfo(np.float32).min))


def _refuse(node: Node, *attributes: str) -> None:
    for name in attributes:
        if node.attribute(name, 0):
            raise UnsupportedError(f"sets {name}, which sparsec cannot compile")
