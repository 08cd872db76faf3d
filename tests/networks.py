"""Transformer parts for tests, written as exporters write them, and what a compiled module is made of."""

import numpy as np

from sparsec.ir import spec_of
from sparsec.passes.graph import values_of
from tests.graphs import Graph

LOWEST = float(np.finfo(np.float32).min)


def kernels(module, feed):
    """The family of each kernel that a run calls, in order."""
    return [timed.symbol.rpartition("_")[0] or timed.symbol for timed in module.time_kernels(feed)]


def specs(plan, kind):
    """The planned model's operations of this class, in order."""
    return [spec for value in values_of(plan.ir_module["main"].body) if (spec := spec_of(value, kind))]


def split_heads(g, x, heads, size, order=(0, 2, 1, 3)):
    return g.op("Transpose", g.op("Reshape", x, [0, 0, heads, size]), perm=order)


def join_heads(g, x, features):
    return g.op("Reshape", g.op("Transpose", x, perm=(0, 2, 1, 3)), [0, 0, features])


def padding_mask(g, mask):
    """From [batch, keys] of ones and zeros."""
    hidden = g.op("Sub", 1.0, g.op("Cast", g.op("Unsqueeze", mask, [1, 2]), to=1))
    return g.op("Mul", hidden, LOWEST)


def self_attention(g, x, heads, size, mask=None, sparsity=0.8):
    features = heads * size
    q, k, v = (g.linear(x, features, features, sparsity) for _ in range(3))
    scores = g.op("MatMul", split_heads(g, q, heads, size), split_heads(g, k, heads, size, (0, 2, 3, 1)))
    scores = g.op("Div", scores, size**0.5)
    weights = g.op("Softmax", g.op("Add", scores, mask) if mask else scores, axis=-1)
    context = join_heads(g, g.op("MatMul", weights, split_heads(g, v, heads, size)), features)
    return g.linear(context, features, features, sparsity)


def encoder(layers=2, heads=3, size=8, vocabulary=50, positions=200, shape=("batch", "sequence")):
    """A BERT, with the inputs `ids` and `mask`."""
    g, features = Graph(), heads * size
    ids, mask = g.input("ids", shape, "int64"), padding_mask(g, g.input("mask", shape, "int64"))
    length = g.op("Shape", ids, start=1)
    places = g.op("Gather", g.random(positions, features), g.op("Slice", np.arange(positions), [0], length))
    x = g.layer_norm(g.op("Add", g.op("Gather", g.random(vocabulary, features), ids), places), features)
    for _ in range(layers):
        x = g.layer_norm(g.op("Add", self_attention(g, x, heads, size, mask), x), features)
        wide = g.op("Gelu", g.linear(x, features, 4 * features))
        x = g.layer_norm(g.op("Add", g.linear(wide, 4 * features, features), x), features)
    return g.model(x)


def sentences(batch, length, vocabulary=50):
    """Padded to different lengths."""
    rng = np.random.default_rng(length)
    lengths = [length, *rng.integers(1, length + 1, batch)][:batch]
    mask = np.arange(length) < np.array(lengths, int).reshape(-1, 1)
    return {"ids": rng.integers(vocabulary, size=(batch, length)), "mask": mask.astype(np.int64)}
