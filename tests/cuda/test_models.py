"""Whole modules on the emulator, against onnxruntime."""

import re

import pytest

import sparsec
from tests.cuda import models
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.networks import kernels


def check(model, *feeds, **options):
    return assert_matches_onnxruntime(model, *feeds, **{"target": "cuda", "arch": "sm_90", **options})


@pytest.mark.parametrize("format", ["dense", "csr"])
def test_bert(emulator, format):
    model, inputs = models.bert()
    module = check(model, inputs(1, 1), inputs(2, 35), format=format)
    assert {layer.format for layer in module.layers} == {format}
    assert module.layers[-1].fused == ("bias", "residual", "layer_norm")
    called = kernels(module, inputs(1, 3))
    assert (called.count("attention"), called.count(format)) == (2, 8)  # query, key and value are one


def test_bert_unfused(emulator):
    model, inputs = models.bert(layers=1)
    module = check(model, inputs(2, 5), fuse=False, input_shapes={"ids": (2, 5), "mask": (2, 5)})
    assert {"softmax", "matmul"} <= set(kernels(module, inputs(2, 5)))


@pytest.mark.parametrize("format", ["dense", "csr", "bitmask"])
def test_cnn(emulator, format):
    model, inputs = models.cnn()
    module = check(model, inputs(2), format=format, input_shapes={"image": (2, 3, 18, 18)})
    assert {"batch_norm", "residual", "relu"} <= set(module.layers[2].fused)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_two_of_four_stack_stays_in_fp16(emulator, arch, tmp_path):
    model, inputs = models.two_of_four_stack()
    module = check(model, inputs(3), inputs(130), arch=arch, format="2:4", tolerance=3e-3, dump_ir=tmp_path)
    assert kernels(module, inputs(3)) == ["nm2_4"] * 2
    signatures = re.findall(r"__global__.*", next(tmp_path.rglob("kernels.cu")).read_text())
    assert not any(re.search(r"float\* __restrict__ (activations|result)", line) for line in signatures)


def test_deltas_serve_one_token_and_many_with_a_norm(emulator):
    g = Graph()
    model = g.model(g.layer_norm(g.op("Relu", g.linear(g.input("x", ["tokens", 300]), 300, 40, 0.8)), 40))
    module = check(model, {"x": g.random(1, 300)}, {"x": g.random(140, 300)}, format="delta")
    assert (module.layers[0].format, module.layers[0].fused[-1]) == ("delta", "layer_norm")


def test_narrowed_weights_run_in_fp16(emulator):
    g = Graph()
    x = g.input("x", [9, 40])
    y = g.layer_norm(g.op("Add", g.linear(g.op("Relu", g.linear(x, 40, 72)), 72, 40), x), 40)
    module = check(g.model(y), {"x": g.random(9, 40)}, weights="fp16", tolerance=3e-3)
    assert all("fp16" in layer.reason for layer in module.layers)


def test_other_operators(emulator):
    model, inputs = models.other_operators()
    check(model, inputs(1), inputs(66))


@pytest.mark.parametrize(
    ("image", "weight", "attributes"),
    [
        (["n", 4, "h", "w"], (6, 4, 3, 2), {"auto_pad": "SAME_LOWER", "strides": [2, 3]}),
        ([2, 4, 9], (6, 2, 3), {"group": 2, "dilations": [2], "pads": [1, 2]}),
        ([1, 2, 4, 5, 3], (5, 2, 2, 3, 1), {"pads": [0, 1, 0, 1, 0, 0]}),
    ],
)
def test_convolution_geometry(emulator, image, weight, attributes):
    g = Graph()
    model = g.model(g.op("Conv", g.input("x", image), g.random(*weight), g.random(weight[0]), **attributes))
    sizes = [{"n": 1, "h": 7, "w": 8}, {"n": 2, "h": 4, "w": 3}]
    check(model, *({"x": g.random(*(named.get(size, size) for size in image))} for named in sizes))


def test_compile_verifies_where_the_module_can_run(emulator, recwarn):
    sparsec.compile(models.two_of_four_stack(16, 1)[0], "cuda", input_shapes={"x": (2, 16)})
    assert not recwarn.list
