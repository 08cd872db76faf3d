import numpy as np
import pytest

from tests.networks import kernels
from tests.quantised_graphs import QuantisedGraph, assert_matches, grid

SHAPES = {
    "pointwise": ((1, 1), {}),
    "padded pointwise": ((1, 1), {"pads": [1, 0, 0, 2]}),
    "same": ((3, 3), {"pads": [1] * 4}),
    "dilated": ((3, 2), {"pads": [2, 3, 2, 0], "dilations": [2, 3]}),
    "strided": ((3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 2]}),
    "coarse": ((2, 5), {"strides": [3, 5], "auto_pad": "SAME_LOWER"}),
    "grouped": ((3, 3), {"group": 2, "strides": [1, 3]}),
    "depthwise": ((3, 3), {"group": 6, "pads": [1] * 4}),
}


@pytest.mark.parametrize("format", ["dense", "bsr", "sell"])
def test_every_geometry_with_dynamic_sizes(format):
    g = QuantisedGraph()
    x = g.rounded(g.input("x", ("n", 6, "h", "w")), 0.02, 117)
    results = [g.qdq_convolution(x, 6, 18, window, {"sparsity": 0.6}, **rest) for window, rest in SHAPES.values()]
    feeds = [{"x": g.random(*shape)} for shape in ((1, 6, 7, 7), (3, 6, 8, 8), (2, 6, 5, 39), (1, 6, 3, 3))]
    module = assert_matches(g.model(*results), *feeds, format=format, threads=3)
    assert all(layer.format.startswith(format) and layer.format.endswith("-int8") for layer in module.layers)


def test_a_dense_depthwise_layer_stores_only_its_own_weights():
    g = QuantisedGraph()
    x = g.rounded(g.input("x", (1, 200, 9, 9)), 0.02, 128)
    model = g.model(g.qdq_convolution(x, 200, 200, (3, 3), {"sparsity": 0}, group=200))
    (layer,) = assert_matches(model, {"x": g.random(1, 200, 9, 9)}).layers
    assert layer.format == "dense-int8"
    assert layer.bytes < 200 * 100


def test_a_signal_and_a_volume():
    g = QuantisedGraph()
    signal, volume = (
        g.rounded(g.input("s", (2, 5, 70)), 0.02, -3, "int8"),
        g.rounded(g.input("v", (1, 4, 3, 4, 5)), 0.02, 9),
    )
    model = g.model(g.qdq_convolution(signal, 5, 7, (3,), pads=[1, 1]), g.qdq_convolution(volume, 4, 3, (2, 2, 2)))
    assert_matches(model, {"s": g.random(2, 5, 70), "v": g.random(1, 4, 3, 4, 5)})


def test_a_residual_block_stays_in_bytes():
    g = QuantisedGraph()
    pattern = {"sparsity": 0.85, "block": 4}
    stem = g.rounded(g.qdq_convolution(g.rounded(g.input("x", (1, 3, 30, 30)), 0.03, 128), 3, 64, (3, 3)), 0.01, 0)
    pooled = g.rounded(g.op("MaxPool", stem, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 0.01, 0)
    inner = g.rounded(g.op("Relu", g.qdq_convolution(pooled, 64, 64, (3, 3), pattern, pads=[1] * 4)), 0.01, 0)
    outer = g.rounded(g.qdq_convolution(inner, 64, 64, (1, 1), pattern), 0.0213, 131)
    feed = {"x": g.random(1, 3, 30, 30)}
    module = assert_matches(g.model(g.rounded(g.op("Add", outer, pooled), 0.0171, 0)), feed, step=0.04)
    assert [layer.format for layer in module.layers[1:]] == ["bsr1x4-int8"] * 2
    assert module.layers[2].fused == ("bias", "rescale", "requantise", "residual", "requantise")
    names = kernels(module, feed)
    assert (names.count("to_planes"), names.count("from_planes"), names.count("max_pool_planes")) == (1, 1, 1)


def test_a_tensor_that_each_reader_quantises_for_itself_stays_in_bytes():
    g = QuantisedGraph()
    first = g.qdq_convolution(g.rounded(g.input("x", (1, 8, 9, 9)), 0.02, 128), 8, 8, (1, 1))
    model = g.model(*(g.qdq_convolution(g.rounded(first, 0.01, 7), 8, 8, (1, 1)) for _ in range(2)))
    feed = {"x": g.random(1, 8, 9, 9)}
    assert kernels(assert_matches(model, feed, step=0.02), feed).count("to_planes") == 1


def test_an_fp32_residual_and_no_fusion():
    g = QuantisedGraph()
    x = g.input("x", (2, 8, 9, 9))
    model = g.model(g.op("Add", g.qdq_convolution(g.rounded(x, 0.02, 128), 8, 8, (3, 3), pads=[1] * 4), x))
    feed = {"x": g.random(2, 8, 9, 9)}
    assert assert_matches(model, feed).layers[0].fused == ("bias", "rescale", "residual")
    assert assert_matches(model, feed, fuse=False).layers[0].fused == ("rescale",)


def test_qlinear_conv_pads_with_the_zero_point():
    g = QuantisedGraph()
    weight = (g.levels(12, 8, 3, 3, dtype="uint8", zero=131), *grid(0.003, 131))
    bias = g.rng.integers(-3000, 3000, 12).astype(np.int32)
    y = g.op(
        "QLinearConv",
        g.input("x", (1, 8, 6, 6), "uint8"),
        *grid(0.02, 200),
        *weight,
        *grid(0.05, 100),
        bias,
        pads=[1] * 4,
    )
    module = assert_matches(g.model((y, "uint8")), {"x": g.rng.integers(0, 256, (1, 8, 6, 6), np.uint8)}, step=1)
    assert module.layers[0].sparsity == pytest.approx(0.9, abs=0.04)


def test_conv_integer_exactly_and_with_dynamic_quantisation():
    g = QuantisedGraph()
    stored = g.rng.integers(200, 256, (5, 40, 3, 3), np.uint8)
    exact = g.op("ConvInteger", g.input("b", (2, 40, 5, 5), "uint8"), stored, np.array(3, np.uint8), pads=[1] * 4)
    levels, scale, zero = g.op("DynamicQuantizeLinear", g.input("x", (2, 40, 15, 15)), outputs=3)
    sums = g.op("Cast", g.op("ConvInteger", levels, stored, zero, np.array(228, np.uint8), pads=[1] * 4), to=1)
    model = g.model((exact, "int32"), g.op("Mul", sums, g.op("Mul", scale, 0.01)))
    feed = {"b": g.rng.integers(180, 256, (2, 40, 5, 5), np.uint8), "x": g.random(2, 40, 15, 15)}
    assert "fit_grid" in kernels(assert_matches(model, feed), feed)
