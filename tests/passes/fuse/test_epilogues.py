"""Each fusion fires once, keeps the answers, and does not fire where it must not."""

import math

import numpy as np
import pytest

from sparsec.epilogues.activations import _CURVES
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.networks import kernels

ROWS, INPUTS, OUTPUTS = 70, 33, 65


def batch_norm(g, x):
    gain, shift, mean = (g.random(OUTPUTS) for _ in range(3))
    return g.op("BatchNormalization", x, gain, shift, mean, 0.5 + np.abs(g.random(OUTPUTS)))


def erf_gelu(g, x):
    return g.op("Mul", g.op("Mul", x, g.op("Add", g.op("Erf", g.op("Div", x, math.sqrt(2))), 1.0)), 0.5)


def tanh_gelu(g, x):
    inner = g.op("Mul", g.op("Add", x, g.op("Mul", g.op("Pow", x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return g.op("Mul", g.op("Mul", 0.5, x), g.op("Add", 1.0, g.op("Tanh", inner)))


def root_mean_square(g, x):
    return g.op("Sqrt", g.op("Add", g.op("ReduceMean", g.op("Pow", x, 2.0), [-1]), 1e-5))


def long_layer_norm(g, x):
    centred = g.op("Sub", x, g.op("ReduceMean", x, [-1]))
    normal = g.op("Div", centred, root_mean_square(g, centred))
    return g.op("Add", g.op("Mul", normal, g.random(OUTPUTS)), g.random(OUTPUTS))


def long_rms_norm(g, x):
    return g.op("Mul", g.random(OUTPUTS), g.op("Mul", x, g.op("Reciprocal", root_mean_square(g, x))))


def residual(g, x):
    return g.op("Add", g.input("other", [ROWS, OUTPUTS]), x)


CASES = {
    "relu": (lambda g, x: g.op("Relu", x), ["relu"]),
    "clip": (lambda g, x: g.op("Clip", x, -0.5, 0.7), ["clip"]),
    "gelu": (lambda g, x: g.op("Gelu", x), ["gelu"]),
    "gelu_tanh": (lambda g, x: g.op("Gelu", x, approximate="tanh"), ["gelu_tanh"]),
    "long gelu": (erf_gelu, ["gelu"]),
    "long gelu_tanh": (tanh_gelu, ["gelu_tanh"]),
    "silu": (lambda g, x: g.op("Mul", g.op("Sigmoid", x), x), ["silu"]),
    "quick_gelu": (lambda g, x: g.op("Mul", x, g.op("Sigmoid", g.op("Mul", x, 1.702))), ["quick_gelu"]),
    "squared_relu": (lambda g, x: g.op("Pow", g.op("Relu", x), 2.0), ["squared_relu"]),
    "leaky_relu": (lambda g, x: g.op("LeakyRelu", x, alpha=0.2), ["leaky_relu"]),
    "sigmoid": (lambda g, x: g.op("Sigmoid", x), ["sigmoid"]),
    "tanh": (lambda g, x: g.op("Tanh", x), ["tanh"]),
    "hard_sigmoid": (lambda g, x: g.op("HardSigmoid", x), ["hard_sigmoid"]),
    "hard_swish": (lambda g, x: g.op("HardSwish", x), ["hard_swish"]),
    "layer_norm": (lambda g, x: g.layer_norm(g.op("Relu", x), OUTPUTS), ["relu", "layer_norm"]),
    "long layer_norm": (long_layer_norm, ["layer_norm"]),
    "rms_norm": (lambda g, x: g.op("RMSNormalization", x, g.random(OUTPUTS)), ["rms_norm"]),
    "long rms_norm": (long_rms_norm, ["rms_norm"]),
    "batch_norm before": (lambda g, x: g.op("Relu", batch_norm(g, x)), ["batch_norm", "relu"]),
    "batch_norm after": (lambda g, x: batch_norm(g, g.op("Relu", x)), ["relu", "batch_norm"]),
    "norm before": (lambda g, x: g.op("Relu", g.layer_norm(x, OUTPUTS)), ["layer_norm", "relu"]),
    "all": (lambda g, x: long_layer_norm(g, residual(g, erf_gelu(g, x))), ["gelu", "residual", "layer_norm"]),
}


def test_every_activation_has_a_case():
    assert {name for _, names in CASES.values() for name in names} >= _CURVES.keys()


def layer(g, **options):
    return g.linear(g.input("x", [ROWS, INPUTS]), INPUTS, OUTPUTS, **options)


def check(g, *outputs, **options):
    feed = {port.name: g.random(*(d.dim_value for d in port.type.tensor_type.shape.dim)) for port in g.inputs}
    module = assert_matches_onnxruntime(g.model(*outputs), feed, format="sell", **options)
    return module, [name for name in kernels(module, feed) if not name.endswith("_panels")]


@pytest.mark.parametrize("case", CASES)
def test_a_layer_and_its_epilogue_are_one_kernel(case):
    g, (epilogue, names) = Graph(opset=23), CASES[case]
    module, called = check(g, epilogue(g, layer(g)))
    assert module.layers[0].fused == ("bias", *names)
    assert called == ["sell_layer"]


def test_fusion_can_be_turned_off():
    g = Graph()
    module, called = check(g, CASES["all"][0](g, layer(g)), fuse=False)
    assert module.layers[0].fused == ()
    assert len(called) > 3


@pytest.mark.parametrize("needed_by", ["the caller", "another node"])
def test_a_value_that_is_needed_elsewhere_ends_the_epilogue(needed_by):
    g = Graph()
    active = g.op("Relu", layer(g))
    module, _ = check(g, g.layer_norm(active, OUTPUTS), active if needed_by == "the caller" else g.op("Sin", active))
    assert module.layers[0].fused == ("bias", "relu")
    assert "layer_norm is not fused" in module.layers[0].reason


def test_a_part_of_an_activation_that_is_needed_elsewhere_stays():
    g = Graph()
    x = layer(g)
    gate = g.op("Sigmoid", x)
    assert check(g, g.op("Mul", x, gate), gate)[0].layers[0].fused == ("bias",)


def test_a_curve_that_is_nearly_gelu_is_not_taken_for_it():
    g = Graph()
    x = layer(g)
    nearly = g.op("Mul", g.op("Mul", x, g.op("Add", g.op("Erf", g.op("Div", x, 1.41)), 1.0)), 0.5)
    assert "gelu" not in check(g, nearly)[0].layers[0].fused


def test_a_tiny_clip_after_a_sigmoid_stays():
    g = Graph()
    guarded = g.op("Clip", g.op("Sigmoid", layer(g)), 1e-7, 1 - 1e-7)
    assert check(g, guarded)[0].layers[0].fused == ("bias", "sigmoid", "clip")


def test_a_norm_over_other_axes_stays():
    g = Graph()
    normal = g.op("LayerNormalization", layer(g), g.random(ROWS, OUTPUTS), axis=0)
    assert check(g, normal)[0].layers[0].fused == ("bias",)


def test_folding_leaves_a_shared_weight_alone():
    g = Graph()
    x, weight = g.input("x", [ROWS, INPUTS]), g.constant(g.weight(INPUTS, OUTPUTS))
    module, _ = check(g, *(batch_norm(g, g.op("MatMul", x, weight)) for _ in range(2)), g.op("MatMul", x, weight))
    assert ["batch_norm" in layer.fused for layer in module.layers] == [True, True, False]


def test_gate_and_up_are_one_kernel():
    g = Graph()
    x = g.input("x", [ROWS, INPUTS])
    gate, up = (g.linear(x, INPUTS, OUTPUTS) for _ in range(2))
    gated = g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), up)
    module, called = check(g, g.linear(gated, OUTPUTS, INPUTS))
    assert (len(module.layers), called) == (3, ["sell_layer"] * 2)


def test_layers_with_one_input_are_one_kernel():
    g = Graph()
    x = g.input("x", [ROWS, INPUTS])
    module, called = check(g, *(g.linear(x, INPUTS, size, bias=size != 17) for size in (40, 17, 64)))
    assert ([layer.shape[0] for layer in module.layers], called) == ([40, 17, 64], ["sell_layer"])


@pytest.mark.parametrize("gated", [True, False])
def test_parts_of_a_layer_stay_in_panels(gated):
    g = Graph()
    first, second = g.op("Split", layer(g), [32, 32, 1], axis=1, outputs=3)[:2]
    y = g.linear(g.op("Mul", g.op("Gelu", first), second) if gated else second, 32, 9)
    feed = {"x": g.random(ROWS, INPUTS)}
    called = kernels(assert_matches_onnxruntime(g.model(y), feed, format="sell"), feed)
    assert called == ["to_panels", "sell_layer", "panel_chain", "sell_layer", "from_panels"]
