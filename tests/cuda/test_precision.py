"""Lower precisions and narrow weights, as whole modules on the emulator."""

import re

import ml_dtypes
import numpy as np
import pytest

import sparsec
from benchmarks.gpu.device.cases import make_weight
from tests.cuda import models
from tests.cuda.test_models import check
from tests.graphs import Graph
from tests.networks import kernels, split_heads

HALF = {"precision": 16, "tolerance": 4e-3}


def source_in(folder):
    return next(folder.rglob("kernels.cu")).read_text()


def weight_bytes(module, folder):
    """The runtime copies this file to the GPU as it is."""
    module.save(folder / "module")
    return (folder / "module" / "weights.bin").stat().st_size


def test_bert_runs_in_fp16_from_end_to_end(emulator, tmp_path):
    model, inputs = models.bert()
    feed = inputs(2, 35)
    module = check(
        model, feed, input_shapes={"ids": (2, 35), "mask": (2, 35)}, format="dense", dump_ir=tmp_path, **HALF
    )
    source = source_in(tmp_path)
    assert "sparsec_load_transposed(" in source and "tf32" not in source
    assert not re.search(r"float\* __restrict__ (activations|query|key|value)\b", source)
    assert kernels(module, feed).count("attention") == 2


def test_an_fp32_file_reaches_the_sparse_tensor_cores(emulator, tmp_path):
    g = Graph()
    model = g.model(g.op("MatMul", g.input("x", [20, 128]), make_weight("2:4", 48, 128, np.float32).T))
    module = check(model, {"x": g.random(20, 128)}, format="2:4", dump_ir=tmp_path, **HALF)
    assert module.layers[0].format == "nm2:4" and "mma.sp" in source_in(tmp_path)


def test_a_residual_that_no_product_rounds_keeps_the_range_of_fp32(emulator):
    g = Graph()
    stream = g.op("Add", g.linear(g.input("x", [4, 32]), 32, 32, 0), g.random(32, scale=1e6))
    check(g.model(g.op("Add", g.linear(g.layer_norm(stream, 32), 32, 32, 0), stream)), {"x": g.random(4, 32)}, **HALF)


@pytest.mark.parametrize(("queries", "size", "value_size"), [(3, 16, 16), (65, 24, 40), (16, 6, 3), (17, 128, 16)])
def test_attention_in_fp16(emulator, queries, size, value_size):
    g = Graph(opset=23)
    shapes = {"q": (1, 2, queries, size), "k": (1, 1, 131, size), "v": (1, 1, 131, value_size)}
    feed = {name: g.random(*shape) for name, shape in shapes.items()}
    feed["mask"] = np.where(g.random(queries, 131) < 1, 0, -np.inf).astype(np.float32)
    check(g.model(g.op("Attention", *(g.input(name, array.shape) for name, array in feed.items()))), feed, **HALF)


def test_attention_in_fp16_sums_its_scores_in_fp32(emulator):
    """They reach 300², which fp16 cannot hold."""
    g = Graph(opset=23)
    x = np.eye(16, dtype=np.float32)[None, None] * 300
    model = g.model(g.op("Attention", *[g.input("x", x.shape)] * 3, scale=1.0))
    np.testing.assert_array_equal(check(model, {"x": x}, **HALF).run(None, {"x": x})[0], x)


def test_few_queries_read_heads_that_are_held_in_fp16(emulator):
    g = Graph()
    x = g.input("x", [1, "tokens", 32])
    q, k, v = (split_heads(g, g.linear(x, 32, 32, 0), 2, 16) for _ in range(3))
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=(0, 1, 3, 2)))
    check(g.model(g.op("MatMul", g.op("Softmax", g.op("Mul", scores, 0.25)), v)), {"x": g.random(1, 5, 32)}, **HALF)


@pytest.mark.parametrize(
    ("bits", "block", "options"), [(4, 32, {}), (4, 64, HALF), (8, 16, {})], ids=["int4", "int4 in fp16", "int8"]
)
def test_grouped_weights_stay_narrow(emulator, tmp_path, bits, block, options):
    model, inputs = models.four_bit(128, block, bits)
    module = check(model, inputs(1), inputs(20), **options)
    assert all(f"{bits}-bit weights, widened on the chip" in layer.reason for layer in module.layers)
    assert kernels(module, inputs(1)).count("dense") == 2
    assert 8 * weight_bytes(module, tmp_path) / (3 * 128**2) < bits + 40 / block + 0.2


@pytest.mark.parametrize(
    ("kind", "sparsity", "format", "most_bits"),
    [(np.int8, 0, "auto", 9), (np.uint8, 0, "auto", 10), (np.int8, 0.7, "bitmask", 4.3), (np.int8, 0.9, "csr", 4.3)],
)
def test_weights_with_a_scale_for_each_row_stay_narrow(emulator, tmp_path, kind, sparsity, format, most_bits):
    g, span = Graph(), np.iinfo(kind)
    zeros = (g.rng.integers(100, 156, 64) * (kind == np.uint8)).astype(kind)
    levels = np.where(
        g.rng.random((256, 64)) < sparsity, zeros, g.rng.integers(span.min, span.max + 1, (256, 64), kind)
    )
    weight = g.op("DequantizeLinear", levels, g.random(64, scale=0.01), zeros, axis=1)
    module = check(g.model(g.op("MatMul", g.input("x", [3, 256]), weight)), {"x": g.random(3, 256)}, format=format)
    assert 8 * weight_bytes(module, tmp_path) / levels.size < most_bits


def test_a_file_that_quantises_its_activations_keeps_int8_weights(emulator, tmp_path):
    g, grid = Graph(), (np.float32(0.03), np.uint8(120))
    x = g.op("DequantizeLinear", g.op("QuantizeLinear", g.input("x", [3, 256]), *grid), *grid)
    weight = g.op("DequantizeLinear", g.rng.integers(-127, 128, (256, 64), np.int8), np.float32(0.01))
    assert weight_bytes(check(g.model(g.op("MatMul", x, weight)), {"x": g.random(3, 256)}), tmp_path) < 1.1 * 256 * 64


def test_bf16_weights_stay_in_two_bytes_and_the_input_in_fp32(emulator, tmp_path):
    g = Graph()
    weight, x = g.random(256, 64).astype(ml_dtypes.bfloat16).astype(np.float32), g.random(5, 256, scale=1e6)
    module = check(g.model(g.op("MatMul", g.input("x", x.shape), weight)), {"x": x}, weights="bf16")
    assert weight_bytes(module, tmp_path) < 2.1 * weight.size


def test_a_depthwise_convolution_reads_int8_weights(emulator):
    g = Graph()
    weight = g.op("DequantizeLinear", g.rng.integers(-127, 128, (4, 1, 3, 3), np.int8), g.random(4), axis=0)
    model = g.model(g.op("Conv", g.input("x", [1, 4, 5, 5]), weight, group=4))
    assert "8-bit weights" in check(model, {"x": g.random(1, 4, 5, 5)}).layers[0].reason


def test_groups_that_no_kernel_can_read_are_widened_with_a_reason(emulator):
    g = Graph(opset=21)
    weight = g.op("DequantizeLinear", g.rng.integers(-9, 9, (24, 16), np.int8), g.random(3, 16), axis=0, block_size=8)
    module = check(g.model(g.op("MatMul", g.input("x", [2, 24]), weight)), {"x": g.random(2, 24)})
    assert "groups of a multiple of 16" in module.layers[0].reason


def test_compile_verifies_a_module_of_lower_precision(emulator):
    with pytest.warns(sparsec.SparsecWarning, match=r"precision=16 changes the outputs by up to 0\.000"):
        sparsec.compile(models.bert(layers=1)[0], "cuda", input_shapes={"ids": (1, 16), "mask": (1, 16)}, precision=16)
