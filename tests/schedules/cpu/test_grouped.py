import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsec
from sparsec.compiler import compile_model
from sparsec.formats.few_tokens.grouped import GroupedDense
from sparsec.formats.few_tokens.windows import GroupedWindows
from sparsec.options import Options
from sparsec.schedules.cpu.encodings.grouped import GroupedLevels
from sparsec.sparsity.pattern import find_pattern
from sparsec.sparsity.quantised import QuantisedMatrix
from tests.graphs import Graph, onnxruntime_outputs
from tests.low_bits import LowBits
from tests.modules import run_emulated


def model_of(weight, level, tokens="tokens"):
    g = Graph()
    return g.model(weight.multiply(g, g.input("x", [tokens, weight.inputs]), level))


def rounded(x, span):
    """As accuracy_level 4 allows."""
    spans = np.pad(x, ((0, 0), (0, -x.shape[1] % span))).reshape(len(x), -1, span)
    largest = np.abs(spans).max(axis=2, keepdims=True)
    return (np.rint(spans * (127 / largest)) * (largest / 127)).reshape(len(x), -1)[:, : x.shape[1]]


def assert_close(got, right, tolerance=2e-6):
    np.testing.assert_allclose(got, right, rtol=0, atol=tolerance * np.abs(right).max())


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    rows=st.integers(1, 140),
    inputs=st.integers(2, 400),
    group=st.sampled_from([3, 16, 24, 32, 128, 256]),
    sparsity=st.sampled_from([0, 0.6, 0.9, 0.999]),
    limits=st.sampled_from([(-8, 7), (-13, 2), (-128, 127), (-200, 55)]),
    slab=st.sampled_from([4, 8, 16]),
)
def test_both_formats_pack_without_loss(rows, inputs, group, sparsity, limits, slab):
    rng = np.random.default_rng(rows)
    levels = rng.integers(*limits, (rows, inputs), np.int16, endpoint=True) * (rng.random((rows, inputs)) >= sparsity)
    matrix = QuantisedMatrix(levels, rng.random((rows, -(-inputs // group))), group)
    coding, pattern = GroupedLevels.of(matrix, 1), find_pattern(matrix)
    for format in (GroupedDense(coding=coding, slab=slab), GroupedWindows.fitted(matrix, coding, 2)):
        if not format.refusal(pattern):
            arrays = format.pack(matrix)
            np.testing.assert_array_equal(format.unpack(arrays, matrix.shape), matrix.dense())
            if format.is_dense or matrix.sparsity > 0.5:
                assert format.bytes(pattern) == pytest.approx(sum(array.nbytes for array in arrays), abs=64)


CASES = [
    ("dense", 4, True, 32, 96),
    ("dense", 4, False, 256, 600),
    ("dense", 8, False, 16, 72),
    ("dense", 8, True, 64, 200),
    ("window", 4, True, 128, 300),
    ("window", 4, False, 32, 100),
]


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(("format", "bits", "symmetric", "block", "inputs"), CASES)
def test_a_layer_is_exact_but_for_the_rounding_that_the_file_allows(format, bits, symmetric, block, inputs, level):
    rng = np.random.default_rng(0)
    weight = LowBits.random(rng, 299, inputs, block, 0.9 * (format == "window"), bits, symmetric)
    module = sparsec.compile(model_of(weight, level), format=format, threads=2, verify=False)
    assert module.layers[0].format == f"{format}-int{bits}"
    for tokens in (1, 3, 4, 7, 197):
        x = rng.standard_normal((tokens, inputs), np.float32)
        assert_close(module.run(None, {"x": x})[0], (rounded(x, min(block, 128)) if level else x) @ weight.dense().T)


@pytest.mark.parametrize(
    ("format", "bits", "block"),
    [("sell", 4, 32), ("bsr4x1", 4, 256), ("hyb", 4, 128), ("tiles2", 8, 16), ("ell", 8, 64)],
)
def test_the_tiled_formats_keep_grouped_levels_exactly(format, bits, block):
    rng, name = np.random.default_rng(0), f"{format}-int{bits}"
    weight = LowBits.random(rng, 99, 300, block, 0.7, bits, symmetric=False)
    module = sparsec.compile(model_of(weight, 4, 70), format=name, threads=2, verify=False)
    assert module.layers[0].format == name
    assert module.layers[0].bytes < sparsec.analyze(model_of(weight, 4, 70), format=format).layers[0].bytes
    x = rng.standard_normal((70, 300), np.float32)
    assert_close(module.run(None, {"x": x})[0], x @ weight.dense().T)


@pytest.mark.parametrize(
    ("format", "precision", "why"),
    [("csr-int4", 32, "no tiles"), ("csr-q15", 16, "no tiles"), ("ell-q7", 8, "keeps single weights")],
)
def test_a_pair_that_no_kernel_can_run_says_why(format, precision, why):
    weight = LowBits.random(np.random.default_rng(0), 64, 256, 32, 0.7)
    (layer,) = sparsec.analyze(model_of(weight, 4, 64), format=format, precision=precision).layers
    assert layer.reason.startswith(f"{format} cannot hold it") and why in layer.reason


def test_accuracy_level_4_gives_onnxruntimes_answer_and_not_that_of_fp32():
    rng = np.random.default_rng(1)
    weight, feed = LowBits.random(rng, 64, 256), {"x": rng.standard_normal((5, 256), np.float32)}
    compiled = compile_model(model_of(weight, 4), Options(), feed)
    assert compiled.report.outputs[0].relative_rms < 1e-5  # so verification's reference rounds too
    got = compiled.module.run(None, feed)[0]
    assert_close(got, onnxruntime_outputs(model_of(weight, 4), feed)[0], 1e-5)
    assert np.abs(got - feed["x"] @ weight.dense().T).max() > 1e-3


@pytest.mark.parametrize("format", ["dense", "window"])
def test_the_largest_sums_do_not_overflow_and_a_nan_spreads(format):
    weight = LowBits.random(np.random.default_rng(2), 40, 256, 128)
    weight.stored[:] = 8
    weight.stored[:8], weight.stored[8:16] = 0, 15
    x = np.array([[1.0], [-1.0], [0.0], [1.0]], np.float32).repeat(256, axis=1)
    x[3, 200] = np.nan
    got = sparsec.compile(model_of(weight, 4), format=format, verify=False).run(None, {"x": x})[0]
    assert_close(got[:3], x[:3] @ weight.dense().T)
    assert np.isnan(got[3, :16]).all()


@pytest.mark.parametrize("arch", ["x86-64-v2", "aarch64", "aarch64-dotprod"])
def test_other_processors_give_the_same_answers(arch):
    rng, g = np.random.default_rng(3), Graph()
    weights = [LowBits.random(rng, 70, 256, 128, zeros, symmetric=False) for zeros in (0, 0.95)]
    x = g.input("x", ["tokens", 256])
    model, formats = g.model(*(weight.multiply(g, x, 4) for weight in weights)), {"*1": "window"}
    module = sparsec.compile(model, arch=arch, layer_formats=formats, verify=False)
    feed = {"x": rng.standard_normal((9, 256), np.float32)}
    for got, weight in zip(run_emulated(module, feed)[0], weights, strict=True):
        assert_close(got, rounded(feed["x"], 128) @ weight.dense().T)


@pytest.mark.parametrize("tokens", [1, "tokens"])
def test_auto_is_never_larger_than_dense_and_halves_the_bytes_at_90_percent(tokens):
    layers = {}
    for zeros in (0, 0.5, 0.7, 0.9, 0.99):
        weight = LowBits.random(np.random.default_rng(4), 512, 1024, 128, zeros)
        layers[zeros] = sparsec.analyze(model_of(weight, 4, tokens), arch="x86-64-v3").layers[0]
        assert layers[zeros].bytes <= layers[0].bytes
        assert "can hold it" not in layers[zeros].reason
    assert layers[0.7].format == "dense-int4"  # a little smaller as windows, but slower for one token
    assert layers[0.9].format == "window-int4"
    assert layers[0.9].bytes < layers[0].bytes / 2
