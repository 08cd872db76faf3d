import ml_dtypes
import numpy as np
import pytest

import sparsec
from tests.quantised_graphs import MICROSOFT, QuantisedGraph, assert_matches, grid


def bytes_like(g, *shape, dtype="uint8"):
    return g.rng.integers(0, 256, shape).astype(dtype)


@pytest.mark.parametrize(("dtype", "zero"), [("int8", 0), ("int8", -7), ("uint8", 127), ("uint8", 250)])
def test_a_weight_equal_to_its_zero_point_is_a_zero(dtype, zero):
    g = QuantisedGraph()
    x = g.rounded(g.input("x", (70, 50)), 0.02, 3, dtype)
    model = g.model(g.rounded(g.qdq_linear(x, 50, 33, name="layer", dtype=dtype, zero=zero), 0.03, 100))
    (layer,) = assert_matches(model, {"x": g.random(70, 50)}, step=0.03).layers
    assert (layer.name, layer.sparsity) == ("layer", pytest.approx(0.9, abs=0.03))
    assert layer.format.endswith("-int8")
    assert layer.fused == ("rescale", "requantise")


def test_a_weight_is_found_behind_quantise_transpose_gemm_and_on_the_left():
    g = QuantisedGraph()
    x = g.rounded(g.input("x", (64, 64)), 0.02, 128)
    trained = g.rounded(g.weight(64, 20).T, 0.01, 0, "int8")
    outputs = (
        g.op("MatMul", x, g.op("Transpose", trained)),
        g.op("Gemm", x, trained, g.random(20), transB=1, alpha=0.5, beta=2.0),
        g.op("MatMul", trained, x),
    )
    layers = assert_matches(g.model(*outputs), {"x": g.random(64, 64)}).layers
    assert [layer.format.endswith("-int8") for layer in layers] == [True] * 3


def test_scales_along_the_inputs_and_sixteen_bits_run_as_fp32():
    g = QuantisedGraph()
    x, stored = g.input("x", (3, 16)), g.levels(16, 8, sparsity=0.5)
    by_input = g.op("MatMul", x, g.op("DequantizeLinear", stored, g.scales(16, 16), axis=0))
    wide = g.op("DequantizeLinear", g.levels(16, 8, dtype="int16"), np.array(1e-4, np.float32))
    model = g.model(by_input, g.op("MatMul", g.rounded(x, 1e-3, 5, "int16"), wide))
    assert len(assert_matches(model, {"x": g.random(3, 16)}).layers) == 2


def test_an_embedding_table_stays_narrow(tmp_path):
    g = QuantisedGraph()
    table = g.op("DequantizeLinear", bytes_like(g, 4000, 64), g.scales(4000, 1), bytes_like(g, 4000), axis=0)
    model = g.model(g.op("Gather", table, g.input("ids", (2, "n"), "int64")))
    assert_matches(model, {"ids": g.rng.integers(0, 4000, (2, 5))}).save(tmp_path / "m")
    assert (tmp_path / "m/weights.bin").stat().st_size < 1.2 * 4000 * 64


@pytest.mark.parametrize("tokens", [2, 70])
def test_dynamic_quantisation_in_its_three_forms(tokens):
    g = QuantisedGraph()
    x, stored, scales, bias = g.input("x", (tokens, 40)), g.levels(40, 24), g.scales(24, 40), g.random(24)
    levels, scale, zero = g.op("DynamicQuantizeLinear", x, outputs=3)
    zeros = np.zeros(24, np.int8)
    outputs = (
        g.dynamic_linear([levels, scale, zero], 40, 24),
        g.op("DynamicQuantizeMatMul", x, stored, scales, zeros, bias, domain=MICROSOFT),
        g.op("MatMulIntegerToFloat", levels, stored, scale, scales, zero, zeros, bias, domain=MICROSOFT),
    )
    values = g.random(tokens, 40)
    layers = assert_matches(g.model(*outputs), *({"x": x} for x in (values, abs(values), 0 * values))).layers
    assert [layer.fused for layer in layers] == [("bias", "rescale")] * 3


@pytest.mark.parametrize("inputs", [96, 3000])
def test_integer_sums_are_exact_even_beyond_fp32(inputs):
    g = QuantisedGraph()
    stored = g.rng.integers(100, 128, (inputs, 5)).astype(np.int8)
    sums = g.op("MatMulInteger", g.input("x", (64, inputs), "uint8"), stored, g.input("zero", (), "uint8"))
    x = g.rng.integers(200, 256, (64, inputs)).astype(np.uint8)
    module = sparsec.compile(g.model((sums, "int32")), verify=False)
    for values, zero in ((x, 0), (255 - x, 255)):
        (got,) = module.run(None, {"x": values, "zero": np.array(zero, np.uint8)})
        np.testing.assert_array_equal(got, (values.astype(np.int64) - zero) @ stored)
    assert [layer.shape for layer in module.layers] == [(5, inputs)]


def test_sums_with_an_integer_bias_and_a_constant_scale_are_one_layer():
    g = QuantisedGraph()
    scale, zero = grid(0.02, 120)
    sums = g.op("MatMulInteger", g.op("QuantizeLinear", g.input("x", (64, 40)), scale, zero), g.levels(40, 24), zero)
    biased = g.op("Add", sums, g.rng.integers(-5000, 5000, 24).astype(np.int32))
    model = g.model(g.op("Relu", g.op("Mul", g.op("Cast", biased, to=1), 1e-4)))
    (layer,) = assert_matches(model, {"x": g.random(64, 40)}).layers
    assert layer.fused == ("bias", "rescale", "relu")


def test_qlinear_matmul_and_qgemm():
    g = QuantisedGraph()
    x = (g.input("x", (64, 40), "uint8"), *grid(0.02, 120))
    weight, bias = (g.scales(24, 40), np.zeros(24, np.int8)), g.rng.integers(-500, 500, 24).astype(np.int32)
    product = g.op("QLinearMatMul", *x, g.levels(40, 24), *weight, *grid(0.02, 90))
    general = g.op("QGemm", *x, g.levels(24, 40), *weight, bias, *grid(0.02, 90), transB=1, alpha=0.7, domain=MICROSOFT)
    layers = assert_matches(
        g.model((product, "uint8"), (general, "uint8")), {"x": bytes_like(g, 64, 40)}, step=1
    ).layers
    assert [layer.operator for layer in layers] == ["QLinearMatMul", "QGemm"]


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_the_qlinear_forms_of_plain_operators(dtype):
    g = QuantisedGraph()
    x, y = (
        (g.input(name, (2, 4, 6, 6), dtype), *grid(scale, 20, dtype)) for name, scale in (("x", 0.0213), ("y", 0.0371))
    )
    out = grid(0.0437, 11, dtype)
    results = [
        g.op("QLinearAdd", *x, *y, *out, domain=MICROSOFT),
        g.op("QLinearMul", *x, *y, *out, domain=MICROSOFT),
        g.op("QLinearSigmoid", *x, *out, domain=MICROSOFT),
        g.op("QLinearLeakyRelu", *x, *out, alpha=0.1, domain=MICROSOFT),
        g.op("QLinearConcat", *out, *x, *y, axis=1, domain=MICROSOFT),
        g.op("QLinearGlobalAveragePool", *x, *out, domain=MICROSOFT),
        g.op("QLinearAveragePool", *x, *out, kernel_shape=[2, 2], domain=MICROSOFT),
        g.op("QLinearWhere", g.rng.random((2, 4, 6, 6)) < 0.5, *x, *y, *out, domain=MICROSOFT),
    ]
    results.append(g.op("MaxPool", results[0], kernel_shape=[2, 2]))
    feeds = {name: bytes_like(g, 2, 4, 6, 6, dtype=dtype) for name in "xy"}
    assert_matches(g.model(*((result, dtype) for result in results)), feeds, step=1)


def test_quantised_attention_and_embeddings():
    g = QuantisedGraph()
    tables = [bytes_like(g, 30, 32), bytes_like(g, 20, 32), bytes_like(g, 2, 32), bytes_like(g, 32), bytes_like(g, 32)]
    scale, zero = grid(0.01, 128)
    ids, kinds, mask = (g.input(name, (2, 9), "int32") for name in ("ids", "kinds", "mask"))
    arguments = (ids, kinds, *tables, mask, *[scale] * 5, *[zero] * 5)
    embedded, lengths = g.op("QEmbedLayerNormalization", *arguments, outputs=2, domain=MICROSOFT)
    levels, scale, zero = g.op("DynamicQuantizeLinear", g.input("x", (2, 9, 32)), outputs=3)
    arguments = (levels, g.levels(32, 96), g.random(96), scale, g.scales(96, 32), lengths, zero, np.zeros(96, np.int8))
    attended = g.op("QAttention", *arguments, num_heads=4, domain=MICROSOFT)
    feeds = {"ids": g.rng.integers(0, 30, (2, 9)), "kinds": np.ones((2, 9)), "mask": np.arange(9) < [[9], [6]]}
    feeds = {name: values.astype(np.int32) for name, values in feeds.items()} | {"x": g.random(2, 9, 32)}
    assert len(assert_matches(g.model(embedded, attended), feeds).layers) == 1


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "float"), (8, "packed"), (2, None)])
def test_matmul_n_bits(bits, zeros):
    g = QuantisedGraph()
    extra = {None: "", "packed": bytes_like(g, 20, -(-3 * bits // 8)), "float": 8 + g.random(20, 3)}[zeros]
    arguments = (g.input("x", (5, 80)), bytes_like(g, 20, 3, 4 * bits), g.scales(60, 80), extra, "", g.random(20))
    model = g.model(g.op("MatMulNBits", *arguments, N=20, K=80, bits=bits, block_size=32, domain=MICROSOFT))
    (layer,) = assert_matches(model, {"x": g.random(5, 80)}).layers
    assert layer.shape == (20, 80)
    assert layer.format.endswith("dense" if zeros == "float" else f"-int{max(bits, 4)}")


@pytest.mark.parametrize("sparsity", [0, 0.95])
def test_four_bit_weights_stay_small_and_their_zeros_are_found(sparsity):
    g = QuantisedGraph()
    stored = np.where(g.rng.random((200, 256)) < sparsity, 8, g.rng.integers(0, 16, (200, 256))).astype(np.uint8)
    arguments = (
        g.input("x", ("n", 256)),
        (stored[:, ::2] | stored[:, 1::2] << 4).reshape(200, 4, 32),
        g.scales(800, 9),
    )
    model = g.model(g.op("MatMulNBits", *arguments, N=200, K=256, bits=4, block_size=64, domain=MICROSOFT))
    (layer,) = assert_matches(model, *({"x": g.random(tokens, 256)} for tokens in (1, 3, 20))).layers
    assert layer.sparsity == pytest.approx(np.mean(stored == 8))
    assert layer.format.startswith("dense") == (not sparsity)
    assert layer.bytes < stored.size


def test_four_bit_weights_in_blocks_as_qdq_and_as_a_table():
    g = QuantisedGraph()
    stored = g.rng.integers(-8, 8, (48, 20)).astype(ml_dtypes.int4)
    weight = g.op("DequantizeLinear", stored, g.scales(60, 48).reshape(3, 20), axis=0, block_size=16)
    table = (bytes_like(g, 10, 16), g.input("ids", (3,), "int64"), g.scales(20, 1).reshape(10, 2))
    rows = g.op("GatherBlockQuantized", *table, block_size=16, domain=MICROSOFT)
    assert_matches(
        g.model(g.op("MatMul", g.input("x", (2, 48)), weight), rows), {"x": g.random(2, 48), "ids": np.array([9, 0, 4])}
    )


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_activations_of_other_types_are_refused_by_name(dtype):
    g = QuantisedGraph()
    with pytest.raises(sparsec.SparsecError, match=f"quantises to {np.dtype(dtype)}"):
        sparsec.compile(g.model(g.rounded(g.input("x", (4,)), 0.1, 0, dtype)))


def test_other_schemes_are_refused_by_name():
    g = QuantisedGraph()
    arguments = (g.input("x", (2, 16)), bytes_like(g, 32), g.random(4))
    with pytest.raises(sparsec.SparsecError, match=r"MatMulBnb4.*NF4"):
        sparsec.compile(g.model(g.op("MatMulBnb4", *arguments, K=16, N=4, block_size=16, domain=MICROSOFT)))


def test_scales_of_the_wrong_length_are_named():
    g = QuantisedGraph()
    weight = g.op("DequantizeLinear", g.levels(16, 8), g.scales(5, 16))
    with pytest.raises(sparsec.SparsecError, match=r"a scale and a zero-point that suit its tensor of \[16, 8\]"):
        sparsec.compile(g.model(g.op("MatMul", g.input("x", (2, 16)), weight)))
