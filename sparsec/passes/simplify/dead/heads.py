"""Dead attention heads: those whose values are constant, or whose result the next layer does not read."""

from dataclasses import replace

import numpy as np
from tvm import relax

from sparsec import ir
from sparsec.ops.attention import Attention, Heads
from sparsec.passes.graph import Graph, Var
from sparsec.passes.shapes import float_tensor, reshaped, same_size
from sparsec.passes.simplify.dead.layers import feed, find_consumers, find_producer, unread


def remove_heads(graph: Graph, var: Var) -> bool:
    """The unit is a key and value head with the query heads that share it. Heads that go into a cache stay."""
    attention = graph.spec(var, Attention)
    if not attention or any(heads.layout != "tokens" for heads in attention.operands):
        return False
    arguments, consumers = graph.arguments(var), find_consumers(graph, var)
    producers = [producer for tensor in arguments[:3] if (producer := find_producer(graph, tensor, [var]))]
    groups = attention.value.count
    if not consumers or len(producers) < 3 or attention.key.count != groups:
        return False

    # The weights of a softmax sum to one, so constant values pass through it. Not where it may give zeros instead.
    values = producers[2].constants()[_features(attention.value)]
    if attention.zero_nan or not _always_has_a_key(*arguments[:2]):
        values = np.where(values == 0, 0, np.nan)
    constants = np.repeat(values, attention.query.count // groups, axis=0).ravel()
    alive = (np.isnan(constants) & ~unread(consumers)).reshape(groups, -1).any(axis=1)
    alive[0] |= not alive.any()
    if alive.all():
        return False

    # One layer may give all three, as in GPT-2.
    places = [_features(heads)[np.repeat(alive, heads.count // groups)] for heads in attention.operands]
    kept = {producer.var: np.zeros(producer.layer.weight.shape[0], bool) for producer in producers}
    for producer, own in zip(producers, places, strict=True):
        kept[producer.var][own] = True
    operands = [
        moved
        for heads, producer, own in zip(attention.operands, producers, places, strict=True)
        if (moved := _moved(heads, own, kept[producer.var]))
    ]
    if len(operands) < 3:
        return False
    unique = {producer.var: producer for producer in producers}
    sources = {old: producer.keeping(graph, kept[old], "heads") for old, producer in unique.items()}
    for at, (producer, heads) in enumerate(zip(producers, operands, strict=True)):
        arguments[at] = reshaped(graph, sources[producer.var], [*ir.shape_of(arguments[at])[:-1], heads.features], var)
    if attention.masked and ir.shape_of(arguments[-1])[1] != 1:
        queries = np.flatnonzero(np.repeat(alive, attention.query.count // groups))
        arguments[-1] = graph.emit(relax.op.take(arguments[-1], ir.constant(queries), axis=1), var)

    smaller = replace(attention, query=operands[0], key=operands[1], value=operands[2])
    features = np.repeat(alive, len(constants) // groups)
    result = float_tensor(*ir.shape_of(var)[:-1], int(features.sum()))
    feed(graph, consumers, graph.emit(ir.call(smaller, arguments, result), var), features, constants, "heads")
    return True


def _always_has_a_key(query: relax.Expr, key: relax.Expr) -> bool:
    """Cross-attention over a sequence of dynamic length may be given an empty one."""
    queries, keys = ir.shape_of(query)[1], ir.shape_of(key)[1]
    return keys > 0 if isinstance(keys, int) else same_size(queries, keys)


def _features(heads: Heads) -> np.ndarray:
    """As [head][size]."""
    return heads.start + heads.step * np.arange(heads.count)[:, None] + np.arange(heads.size)


def _moved(heads: Heads, places: np.ndarray, kept: np.ndarray) -> Heads | None:
    """Where the remaining heads lie among the kept features, if they are still evenly spaced."""
    starts = np.cumsum(kept)[places[:, 0]] - 1
    steps = set(np.diff(starts).tolist()) or {heads.size}
    if len(steps) > 1:
        return None
    return replace(heads, count=len(starts), features=int(kept.sum()), start=int(starts[0]), step=steps.pop())
