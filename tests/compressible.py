"""Small dense models that have something to spare, with inputs for them."""

import numpy as np

from sparsec.frontend.onnx.read import read_model
from sparsec.tools.compression.network import prepare
from tests.graphs import Graph
from tests.networks import padding_mask, self_attention


def correlated(count, features, seed=0):
    """As real features are, which lets some weights stand in for others."""
    mixing = np.random.default_rng(99).standard_normal((6, features))
    rng = np.random.default_rng(seed)
    return (rng.standard_normal((count, 6)) @ mixing / 2 + 0.05 * rng.standard_normal((count, features)) + 0.5).astype(
        "f"
    )


def perceptron(output="embedding", outputs=16, batch="batch", opset=20):
    g = Graph(opset=opset)
    x = g.input("x", [batch, 32])
    for name, inputs in (("first", 32), ("middle", 128)):
        x = g.op("Relu", g.linear(x, inputs, 128, 0, name=name))
    g.linear(x, 128, outputs, 0, name="last")
    g.nodes[-1].output[0] = output
    return g.model(output)


def convolutional():
    g = Graph()

    def conv(x, inputs, outputs, size, **attributes):
        kernel = g.random(outputs, inputs // attributes.get("group", 1), size, size, scale=(inputs * size**2) ** -0.5)
        return g.op("Conv", x, kernel, g.random(outputs, scale=0.1), **attributes)

    x = g.op("Relu", conv(g.input("x", ["batch", 3, 12, 12]), 3, 32, 3, strides=[2, 2], auto_pad="SAME_UPPER"))
    inner = g.op("Relu", conv(x, 32, 48, 1))
    x = g.op("Relu", g.op("Add", conv(inner, 48, 32, 3, pads=[2] * 4, dilations=[2, 2]), x))
    x = g.op("Flatten", g.op("GlobalAveragePool", conv(x, 32, 32, 3, group=2)))
    return g.model(g.op("Gemm", x, g.random(10, 32), g.random(10), transB=1))


def pictures(count, seed=0):
    coarse = np.random.default_rng(seed).standard_normal((count, 3, 3, 3))
    return {"x": np.kron(coarse, np.ones((4, 4))).astype(np.float32)}


def transformer(heads=4, size=8, vocabulary=2100):
    g, features = Graph(), heads * size
    ids, mask = (g.input(name, ["batch", "sequence"], "int64") for name in ("input_ids", "attention_mask"))
    x = g.layer_norm(g.op("Gather", correlated(vocabulary, features), ids), features)
    x = g.layer_norm(g.op("Add", self_attention(g, x, heads, size, padding_mask(g, mask), 0), x), features)
    wide = g.op("Gelu", g.linear(x, features, 4 * features, 0))
    return g.model(g.layer_norm(g.op("Add", g.linear(wide, 4 * features, features, 0), x), features))


def texts(count, seed=0, length=12):
    rng = np.random.default_rng(seed)
    mask = np.arange(length) < rng.integers(3, length + 1, (count, 1))
    return {"input_ids": rng.integers(1, 2100, (count, length)) * mask, "attention_mask": mask.astype(np.int64)}


def network_of(model):
    return prepare(read_model(model))


def relative_error(ours, theirs):
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - theirs.mean(axis=0)))
