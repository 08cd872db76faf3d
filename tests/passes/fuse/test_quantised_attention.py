import numpy as np
import pytest

from tests.quantised_graphs import QuantisedGraph, assert_matches


def attention(g, rounds_masked):
    """With QuantizeLinear and DequantizeLinear on both sides of each product, as static quantisation leaves it."""
    x = g.rounded(g.input("x", (2, "n", 32)), 0.03, 128)

    def heads(order, factor=None):
        split = g.op("Transpose", g.op("Reshape", g.qdq_linear(x, 32, 32, sparsity=0.5), [0, 0, 2, 16]), perm=order)
        return g.rounded(g.op("Mul", split, factor) if factor else split, 0.0317, 120)

    scores = g.rounded(g.op("MatMul", heads([0, 2, 1, 3], 0.7), heads([0, 2, 3, 1])), 0.213, 131)
    masked = g.op("Add", g.op("Div", scores, 4.0), g.input("mask", (2, 1, 1, "n")))
    weights = g.op("Softmax", g.rounded(masked, 0.0231, 60) if rounds_masked else masked)
    context = g.rounded(g.op("MatMul", g.rounded(weights, 0.00373, 0), heads([0, 2, 1, 3])), 0.0211, 125)
    joined = g.op("Reshape", g.op("Transpose", context, perm=[0, 2, 1, 3]), [0, 0, 32])
    return g.model(g.qdq_linear(g.rounded(joined, 0.0211, 125), 32, 32))


@pytest.mark.parametrize("rounds_masked", [False, True])
def test_attention_is_one_kernel_and_rounds_where_the_file_does(rounds_masked):
    g = QuantisedGraph()
    model, feeds = attention(g, rounds_masked), []
    for tokens in (2, 37):
        hidden = np.arange(tokens) >= np.array([tokens, tokens // 2]).reshape(2, 1, 1, 1)
        feeds.append({"x": g.random(2, tokens, 32), "mask": np.where(hidden, -1e30, 0).astype(np.float32)})
    module = assert_matches(model, *feeds, step=0.05)
    assert [layer.fused for layer in module.layers] == [("rescale", "requantise")] * 3 + [("rescale",)]
    kernels = [kernel.symbol for kernel in module.time_kernels(feeds[1])]
    assert sum(symbol.startswith("attention") for symbol in kernels) == 1
    assert not any(symbol.startswith(("loops", "softmax", "matmul")) for symbol in kernels)
