import numpy as np
import pytest

import sparsec
from tests.networks import kernels
from tests.quantised_graphs import QuantisedGraph, assert_matches


@pytest.mark.parametrize(
    ("pattern", "format"), [({"sparsity": 0}, "dense-int8"), ({"block": 4}, "bsr1x4-int8"), ({}, "sell-int8")]
)
def test_the_format_follows_the_pattern_and_the_epilogue_is_fused(pattern, format):
    g = QuantisedGraph()
    x = g.input("x", (2, "n", 530))
    y = g.layer_norm(g.op("Add", g.op("Gelu", g.dynamic_linear(x, 530, 530, **pattern)), x), 530)
    module = assert_matches(g.model(y), *({"x": g.random(2, tokens, 530)} for tokens in (1, 32, 43)), threads=2)
    assert [(layer.format, layer.fused) for layer in module.layers] == [
        (format, ("bias", "rescale", "gelu", "residual", "layer_norm"))
    ]


def test_layers_with_one_input_quantise_it_once_even_when_gated():
    g = QuantisedGraph()
    x, feed = g.op("DynamicQuantizeLinear", g.input("x", (64, 96)), outputs=3), {"x": g.random(64, 96)}
    gate, up, other = (g.dynamic_linear(x, 96, 80, block=4) for _ in range(3))
    names = kernels(assert_matches(g.model(g.op("Mul", g.op("Relu", gate), up), other), feed), feed)
    assert (names.count("to_int8"), names.count("bsr1x4_int8_layer")) == (1, 2)


def test_a_rounding_is_kept_only_if_something_else_reads_it():
    for exposed in (False, True):
        g = QuantisedGraph()
        hidden = g.rounded(g.qdq_linear(g.rounded(g.input("x", (64, 48)), 0.02, 128), 48, 48), 0.01, 99)
        model = g.model(g.qdq_linear(hidden, 48, 8), *[hidden] * exposed)
        module = assert_matches(model, {"x": g.random(64, 48)}, step=0.01)
        assert module.layers[0].fused == ("rescale", "requantise")[: 1 + exposed]


@pytest.mark.parametrize(("tokens", "options"), [(1, {}), (64, {"format": "csr"})])
def test_a_floating_point_kernel_still_rounds_its_input(tokens, options):
    g = QuantisedGraph()
    x = g.input("x", (tokens, 256))
    model = g.model(g.dynamic_linear(x, 256, 256), g.qdq_linear(g.rounded(x, 0.1, 9), 256, 256, dtype="uint8", zero=30))
    layers = assert_matches(model, {"x": g.random(tokens, 256)}, **options).layers
    assert [("int8" in layer.format, "int8 weights" in layer.reason) for layer in layers] == [(False, True)] * 2


def test_ties_round_to_even():
    g = QuantisedGraph()
    x = g.rounded(g.input("x", (64, 8)), 0.1, 127)
    unit = g.op("DequantizeLinear", np.eye(8, dtype=np.int8), 1.0)
    halves = ((np.arange(512) % 300 - 150.5) * np.float32(0.1)).astype(np.float32).reshape(64, 8)
    right = np.clip(np.rint(halves / np.float32(0.1)), -127, 128) * np.float32(0.1)
    for output in (g.op("MatMul", x, unit), x):
        (got,) = sparsec.compile(g.model(output), verify=False).run(None, {"x": halves})
        np.testing.assert_allclose(got, right, rtol=1e-6)


def test_the_tuner_measures_integer_formats():
    g = QuantisedGraph()
    model = g.model(g.dynamic_linear(g.input("x", (64, 128)), 128, 128, block=4))
    (layer,) = assert_matches(model, {"x": g.random(64, 128)}, tune=True).layers
    assert layer.format.endswith("-int8")
    assert "measured" in layer.reason


@pytest.mark.parametrize("format", ["dense-int8", "bsr1x4-int8", "sell-int8"])
def test_tiny_layers_empty_weights_and_no_tokens(format):
    g = QuantisedGraph()
    shapes = ((1, 1, 0), (3, 17, 0.5), (5, 2, 1))
    outputs = [g.dynamic_linear(g.input(f"x{k}", ("n", k)), k, n, sparsity=sparsity) for k, n, sparsity in shapes]
    feeds = [{f"x{k}": g.random(tokens, k) for k, _, _ in shapes} for tokens in (1, 65, 0)]
    module = assert_matches(g.model(*outputs), *feeds[:2], format=format)
    assert {layer.format for layer in module.layers} == {format}
    assert [output.shape for output in module.run(None, feeds[2])] == [(0, 1), (0, 17), (0, 2)]


def test_a_factor_for_each_input_joins_the_quantising_and_a_fixed_grid_joins_the_layer_before():
    g = QuantisedGraph()
    x = g.layer_norm(g.input("x", (70, 96)), 96)
    smoothed = g.rounded(g.op("Mul", x, g.rng.uniform(0.3, 1, 96).astype(np.float32)), 0.03, 120)
    hidden = g.rounded(g.op("Relu", g.qdq_linear(smoothed, 96, 200)), 0.02, 0)
    feed = {"x": g.random(70, 96)}
    names = kernels(assert_matches(g.model(g.op("Add", g.qdq_linear(hidden, 200, 96), x)), feed), feed)
    assert (names.count("to_int8"), names.count("panel_chain")) == (1, 1)
