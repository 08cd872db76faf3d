"""ONNX's own Attention, RotaryEmbedding and cache update."""

import numpy as np
from tvm import te, tirx

from sparsec.errors import ModelError
from sparsec.frontend.onnx import heads
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.operators.creation import count_up
from sparsec.frontend.onnx.operators.slicing import padded, part
from sparsec.frontend.onnx.registry import MICROSOFT, operator
from sparsec.frontend.onnx.sizes import all_of, product, same, spell
from sparsec.frontend.onnx.values import Value
from sparsec.ir import Size


@operator("Attention")
def attention(node: Node) -> Value:
    graph = node.graph
    counts = [node.attribute(f"{kind}_num_heads", 0) for kind in ("q", "kv", "kv")]
    query, key, value = (heads.split_heads(graph, node.value(index), counts[index]) for index in range(3))
    if node.has(4) != node.has(5) or (node.has(4) and node.has(6)):
        raise ModelError("needs past_key and past_value together, and cannot take nonpad_kv_seqlen with them")
    key, value = heads.after(graph, node.optional(4), key), heads.after(graph, node.optional(5), value)
    masks = _masks(node, graph.shape(query), graph.shape(key)[2])
    mask = [heads.total(graph, masks)] if masks else []
    scale, cap = node.attribute("scale", None), node.attribute("softcap", 0.0)
    attended = heads.attend(graph, query, key, value, mask, scale, cap)
    output, weights = attended.output, attended.weights
    if node.has(3) or node.has(6) or node.attribute("left_window_size", -1) >= 0:
        # A query that may see no key gives zeros, where softmax gives NaN.
        blind = graph.apply("equal", node.convert("ReduceMax", mask[0], np.array([-1])), -np.inf)
        output, weights = (graph.apply("where", blind, 0, tensor) for tensor in (output, weights))
    scores = [attended.scaled, attended.capped, attended.masked, weights][node.attribute("qk_matmul_output_mode", 0)]
    return heads.merge_heads(graph, output) if node.rank(0) == 3 else output, key, value, scores


def _masks(node: Node, query: list[Size], keys: Size) -> list[Value]:
    graph, dtype, (batch, _, queries, _) = node.graph, node.dtype(0), query
    masks, allowed = [], []
    before = heads.scalar(node.shape(4)[2] if node.has(4) else 0)
    if node.has(3):
        masks.append(_given_mask(node, keys))
    if node.has(6):
        lengths = heads.per_sequence(graph, node.value(6), batch)
        allowed.append(graph.apply("less", count_up(graph, keys), lengths))
        before = graph.apply("subtract", lengths, heads.scalar(queries))
    left = node.attribute("left_window_size", -1)
    right = 0 if node.attribute("is_causal", 0) else node.attribute("right_window_size", -1)
    for compare, reach, limit in (("less_equal", left, left), ("greater_equal", right, -right)):
        if reach >= 0:
            allowed.append(graph.apply(compare, heads.distances(graph, queries, keys, before), limit))
    return masks + [heads.additive(graph, flags, dtype=dtype) for flags in allowed]


def _given_mask(node: Node, keys: Size) -> Value:
    """One that is shorter than the keys hides the rest of them."""
    graph, dtype, mask, shape = node.graph, node.dtype(0), node.value(3), node.shape(3)
    mask = heads.additive(graph, mask, dtype=dtype) if node.dtype(3) == "bool" else graph.cast(mask, dtype)
    if not shape:
        return graph.reshape(mask, [1])
    missing = graph.facts.simplify(keys - shape[-1])
    if same(missing, 0):
        return mask
    graph.facts.require(missing >= 0, f"a mask for at most its {spell(keys)} keys")
    zeros: list[Size] = [0] * len(shape)
    return padded(graph, mask, zeros, [*zeros[1:], missing], "constant", np.array(-np.inf, dtype))


@operator("RotaryEmbedding")
def rotary_embedding(node: Node) -> Value:
    tables = node.value(1), node.value(2)
    return _rotated(node, [node.convert("Gather", t, node.value(3)) if node.has(3) else t for t in tables])


@operator("RotaryEmbedding", domain=MICROSOFT)
def microsoft_rotary_embedding(node: Node) -> Value:
    """A single position is that of the first token."""
    graph, positions, tokens = node.graph, node.value(1), node.shape(0)[-2]
    if node.attribute("is_packed_batching", 0):
        return NotImplemented
    if node.rank(1) < 2:
        graph.facts.unify(node.shape(1)[0] if node.rank(1) else 1, 1, "one position, or one for each token")
        positions = graph.apply("add", graph.reshape(positions, [1, 1]), count_up(graph, tokens))
    tables = [node.value(2), node.value(3)]
    if (half := node.attribute("rotary_embedding_dim", 0) // 2) and not same(node.shape(2)[-1], half):
        # onnxruntime reads a wider table as if its rows were this long.
        size = product(node.shape(2))
        flat = (part(graph, graph.reshape(table, [size]), 0, 0, size // half * half) for table in tables)
        tables = [graph.reshape(table, [size // half, half]) for table in flat]
    return _rotated(node, [node.convert("Gather", table, positions) for table in tables])


def _rotated(node: Node, tables: list[Value]) -> Value:
    graph = node.graph
    if width := node.attribute("rotary_embedding_dim", 0):
        graph.facts.require(2 * graph.shape(tables[0])[-1] >= width, f"tables for {width} rotated features")
        tables = [part(graph, table, 2, 0, width // 2) for table in tables]
    count = node.attribute("num_heads", 0) or node.shape(0)[-1] // (2 * graph.shape(tables[0])[-1])
    value = heads.split_heads(graph, node.value(0), count)
    result = heads.rotate(graph, value, tables[0], tables[1], bool(node.attribute("interleaved", 0)))
    return heads.merge_heads(graph, result) if node.rank(0) == 3 else result


@operator("TensorScatter")
def tensor_scatter(node: Node) -> Value:
    graph, shape, axis = node.graph, node.shape(0), node.axis(-2)
    circular, length = node.choice("mode", ("linear", "circular")) == "circular", node.shape(1)[axis]
    graph.facts.require(all_of([axis > 0, length <= shape[axis]]), "an update that fits its cache, after the batch")
    update = graph.expect(node.value(1), [*shape[:axis], length, *shape[axis + 1 :]], "an update")
    starts = node.value(2) if node.has(2) else graph.broadcast_to(np.array(0), shape[:1])

    def element(index: list[tirx.Expr], cache: te.Tensor, update: te.Tensor, starts: te.Tensor) -> tirx.Expr:
        at = index[axis] - starts[index[0]]
        at = at % cache.shape[axis] if circular else at
        inside = tirx.And(at >= 0, at < update.shape[axis])
        return tirx.if_then_else(inside, update(*index[:axis], at, *index[axis + 1 :]), cache(*index))

    starts = graph.expect(starts, shape[:1], "write_indices")
    return graph.generate("tensor_scatter", node.shape(0), element, node.tensor(0), update, starts)
