"""precision=16 and precision=8, as a user meets them."""

from types import SimpleNamespace

import numpy as np
import pytest

import sparsec
from sparsec.errors import OptionError, SparsecWarning, VerificationError
from sparsec.formats.dense import Dense
from sparsec.frontend.onnx.read import read_model
from sparsec.hardware import CPUS
from sparsec.methods.cpu.encoded import EncodedPanels, weigh_precision
from sparsec.offers import Offer
from sparsec.options import Options
from sparsec.targets.cpu import cpu_methods
from sparsec.verify import verify
from tests.graphs import Graph, onnxruntime_outputs

WIDTH, HIDDEN = 192, 400
SUFFIXES = {16: ("-q15", "-bf16"), 8: ("-q7", "-q15", "-bf16")}


def feed_forward(tokens, sparsity, gated=False, seed=0):
    g = Graph(seed)
    x = g.layer_norm(g.input("x", (1, tokens, WIDTH)), WIDTH)
    hidden = g.op("Gelu", g.linear(x, WIDTH, HIDDEN, sparsity, name="up"))
    if gated:
        hidden = g.op("Mul", hidden, g.linear(x, WIDTH, HIDDEN, sparsity, name="gate"))
    return g.model(g.layer_norm(g.op("Add", g.linear(hidden, HIDDEN, WIDTH, sparsity, name="down"), x), WIDTH))


def feed(tokens):
    return {"x": np.random.default_rng(tokens).standard_normal((1, tokens, WIDTH), np.float32)}


def error_of(module, model, inputs):
    (got,), (right,) = module.run(None, inputs), onnxruntime_outputs(model, inputs)
    return np.linalg.norm(got - right) / np.linalg.norm(right)


@pytest.mark.parametrize(("precision", "sparsity", "limit"), [(16, 0.7, 4e-3), (8, 0.7, 4e-2), (8, 0, 4e-2)])
def test_any_number_of_tokens_is_within_the_error_that_verification_states(precision, sparsity, limit):
    model = feed_forward("tokens", sparsity)
    with pytest.warns(SparsecWarning, match=rf"precision={precision} changes the outputs by up to 0\.0\d+ \(relative"):
        module = sparsec.compile(model, precision=precision, threads=2)
    assert all(layer.format.endswith(SUFFIXES[precision]) for layer in module.layers)
    for tokens in (1, 9, 33, 64, 130):
        assert 1e-5 < error_of(module, model, feed(tokens)) < limit
    alone, among = module.run(None, {"x": feed(130)["x"][:, 77:78]})[0], module.run(None, feed(130))[0]
    np.testing.assert_allclose(alone[0, 0], among[0, 77], atol=limit)


@pytest.mark.parametrize("gated", [False, True])
def test_activations_stay_narrow_between_narrow_layers(gated):
    model = feed_forward(70, 0.7, gated)
    fused, apart = (
        sparsec.compile(model, precision=16, format="sell-q15", fuse=fuse, verify=False) for fuse in (True, False)
    )
    calls = [[kernel.symbol for kernel in module._stored.manifest.variants[0].kernels] for module in (fused, apart)]
    assert [sum(symbol.startswith("to_q15") for symbol in each) for each in calls] == [1, 2]
    assert sum("_layer_" in symbol for symbol in calls[0]) == 2
    assert max(error_of(module, model, feed(70)) for module in (fused, apart)) < 4e-3


def test_a_result_that_is_also_an_output_stays_fp32():
    g = Graph()
    hidden = g.op("Relu", g.linear(g.input("x", (1, 70, WIDTH)), WIDTH, HIDDEN, 0.7))
    model = g.model(hidden, g.linear(hidden, HIDDEN, WIDTH, 0.7))
    module = sparsec.compile(model, precision=16, format="sell-q15", verify=False)
    for got, right in zip(module.run(None, feed(70)), onnxruntime_outputs(model, feed(70)), strict=True):
        np.testing.assert_allclose(got, right, atol=0.02)


def test_a_layer_that_would_lose_too_much_takes_16_bits_and_says_so():
    g = Graph()
    x, spiky = g.input("x", (1, 128, WIDTH)), g.weight(WIDTH, HIDDEN, 0)
    spiky[::50] *= 500
    model = g.model(g.op("MatMul", x, spiky, name="spiky"), g.linear(x, WIDTH, HIDDEN, 0, name="plain"))
    spiky, plain = sparsec.compile(model, arch="x86-64-v3", precision=8, verify=False).layers
    assert (spiky.format, plain.format) == ("dense-q15", "dense-q7")
    assert "not dense-q7, as 8 bits would change its result by" in spiky.reason


def test_inputs_that_a_norm_makes_loud_do_not_drown_the_others():
    g = Graph()
    gain, weight = np.ones(WIDTH, np.float32), g.weight(WIDTH, HIDDEN, 0)
    gain[[3, 150]] = 40
    x = g.op("LayerNormalization", g.input("x", (1, 128, WIDTH)), gain)
    model = g.model(g.op("MatMul", x, weight / gain[:, None]))
    assert error_of(sparsec.compile(model, precision=8, verify=False), model, feed(128)) < 0.04


def test_outliers_keep_a_layer_at_16_bits_unless_8_gain_much():
    g = Graph()
    gain = np.ones(WIDTH, np.float32)
    gain[3] = 4
    x = g.op("LayerNormalization", g.input("x", (1, 128, WIDTH)), gain)
    model = g.model(g.linear(x, WIDTH, 4 * HIDDEN, 0.85), g.linear(x, WIDTH, 4 * HIDDEN, 0))
    sparse, dense = sparsec.compile(model, arch="x86-64-v3", precision=8, verify=False).layers
    assert (sparse.format.partition("-")[2], dense.format) == ("q15", "dense-q7")
    assert "its input has outliers" in sparse.reason


@pytest.mark.parametrize(("gain", "taken"), [(1.1, "q15"), (1.5, "bf16")])
def test_bf16_must_be_clearly_faster_than_q15(gain, taken):
    cpu = CPUS["x86-64-v4-bf16"]
    methods = {method.encoding.name: method for method in cpu_methods(cpu) if isinstance(method, EncodedPanels)}
    offers = [Offer(methods["bf16"], Dense(), 1 / gain), Offer(methods["q15"], Dense(), 1.0)]
    site = SimpleNamespace(options=Options(precision=16))
    usual = [offer for offer in weigh_precision(site, offers) if not offer.reserve]
    assert min(usual, key=lambda offer: offer.cost).method is methods[taken]


@pytest.mark.parametrize("precision", [16, 8])
def test_analyze_predicts_the_gain_over_dense_fp32(precision):
    model = feed_forward(128, 0.8)
    wide, narrow = (sparsec.analyze(model, arch="x86-64-v4-bf16", precision=bits) for bits in (32, precision))
    assert narrow.dense_seconds == pytest.approx(wide.dense_seconds)
    assert narrow.predicted_speedup > wide.predicted_speedup
    unpruned = sparsec.analyze(feed_forward(128, 0), arch="x86-64-v4-bf16", precision=precision)
    assert f"about {unpruned.predicted_speedup:.1f}x as fast" in " ".join(unpruned.advice)


def test_weights_that_are_not_finite_stay_fp32():
    g = Graph()
    weight = g.weight(WIDTH, HIDDEN, 0.5)
    weight[0, 3] = np.inf
    module = sparsec.compile(g.model(g.op("MatMul", g.input("x", (1, 128, WIDTH)), weight)), precision=8, verify=False)
    assert "not finite" in module.layers[0].reason
    assert np.flatnonzero(~np.isfinite(module.run(None, feed(128))[0]).all(axis=(0, 1))).tolist() == [3]


def test_a_saved_module_is_verified_at_its_own_precision(tmp_path):
    sparsec.compile(feed_forward(70, 0.7), precision=8, verify=False).save(tmp_path / "module")
    module = sparsec.load(tmp_path / "module")
    with pytest.warns(SparsecWarning, match="precision=8 changes"):
        assert 1e-4 < verify(read_model(feed_forward(70, 0.7)), module).outputs[0].relative_rms < 0.05
    with pytest.raises(VerificationError, match=r"relative RMS error is .*, and precision=8 allows 0\.3"):
        verify(read_model(feed_forward(70, 0.7, seed=1)), module)


def test_the_default_keeps_the_files_arithmetic():
    assert not any(layer.format.endswith(SUFFIXES[8]) for layer in sparsec.compile(feed_forward(70, 0.7)).layers)


@pytest.mark.parametrize("precision", [4, "16", None, True, 16.5])
def test_other_precisions_are_refused(precision):
    with pytest.raises(OptionError, match="precision must be one of 32, 16, 8"):
        sparsec.compile(feed_forward(70, 0.7), precision=precision)
