import numpy as np

from tests.graphs import Graph, assert_matches_onnxruntime


def test_products_without_a_sparse_kernel_are_listed_with_the_reason():
    g = Graph()
    x, weight = g.input("x", [3, 4, 8]), np.triu(g.random(8, 8))
    g.op("MatMul", x, weight, name="unused")
    stacked = g.op("MatMul", x, np.stack([weight] * 3), name="stacked")
    real = g.op("MatMul", x, weight, name="real")
    double = g.op("MatMul", g.op("Cast", x, to=11), weight.astype(np.float64), name="double")
    layers = assert_matches_onnxruntime(g.model(stacked, real, (double, "float64")), {"x": g.random(3, 4, 8)}).layers
    assert [(layer.name, layer.sparsity) for layer in layers] == [
        (name, 28 / 64) for name in ("unused", "stacked", "real", "double")
    ]
    for layer, word in zip(layers, ("removed", "stack", "zeros", "float64"), strict=True):
        assert word in layer.reason
