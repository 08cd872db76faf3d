import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsec
from sparsec import backend
from sparsec.sparsity.matrix import Matrix
from sparsec.tools.analysis.pictures import picture_of
from tests.graphs import Graph


def stack(*sparsities, width=256, rows="batch", block=(1, 1), noise=0.0):
    g = Graph()
    x = g.input("x", [rows, width])
    for number, sparsity in enumerate(sparsities):
        weight = g.weight(width, width, sparsity, block) + g.random(width, width, scale=noise)
        x = g.op("Tanh", g.op("MatMul", x, weight, name=f"layer{number}"))
    return g.model(x)


def advice(model, **arguments):
    return " ".join(sparsec.analyze(model, **arguments).advice)


def test_the_figures_of_a_layer_that_can_be_counted_by_hand(monkeypatch):
    monkeypatch.delattr(backend, "build_variants")
    g = Graph()
    weight = np.zeros((64, 32), np.float32)
    weight[np.arange(64), np.arange(64) % 32] = 1
    weight[:, 0] = 1  # 64 non-zeros in one row, and 2 in each of the other 31
    result = sparsec.analyze(g.model(g.op("MatMul", g.input("x", [50, 64]), weight)), format="csr")
    (layer,) = result.layers
    assert (result.dense_flops, result.sparse_flops) == (2 * 50 * 2048, 2 * 50 * 126)
    assert result.theoretical_speedup == result.theoretical_compression == pytest.approx(2048 / 126)
    assert (layer.longest_row, layer.row_imbalance) == (64, pytest.approx(64 / (126 / 32)))
    assert layer.bytes - layer.index_bytes == 4 * 126
    assert result.effective_compression == 4 * 2048 / layer.bytes < result.theoretical_compression
    assert layer.runner_up not in (None, "csr")
    assert {cost.format: cost.bytes for cost in layer.formats}["dense"] >= 4 * 2048


def test_the_plan_is_the_one_that_compile_makes():
    model = stack(0.9, 0, block=(4, 4))
    analysed, compiled = sparsec.analyze(model).layers, sparsec.compile(model, verify=False).layers
    assert [(x.name, x.format, x.bytes, x.reason) for x in analysed] == [
        (x.name, x.format, x.bytes, x.reason) for x in compiled
    ]
    assert [layer.pattern for layer in analysed] == ["block 4x4", "dense"]


def test_dynamic_sizes_get_typical_values_and_attention_counts():
    g = Graph()
    x = g.linear(g.input("x", ["batch", "sequence", 64]), 64, 64)
    scores = g.op("Softmax", g.op("MatMul", x, g.op("Transpose", x, perm=[0, 2, 1])))
    pooled = g.op("ReduceMean", g.op("MatMul", scores, x), [1], keepdims=0)
    result = sparsec.analyze(g.model(g.linear(pooled, 64, 8, 0)))
    assert result.input_shapes == {"x": (1, 128, 64)}
    assert [layer.tokens for layer in result.layers] == [128, 1]
    assert result.dense_flops == 2 * (128 * 64 * 64 + 2 * 128 * 128 * 64 + 64 * 8)
    assert "no weights" in " ".join(result.advice)


def test_a_convolution_counts_its_output_pixels():
    g = Graph()
    y = g.op("Conv", g.input("x", ["batch", 8, 20, 20]), g.random(16, 4, 3, 3), group=2, strides=[2, 2], pads=[1] * 4)
    result = sparsec.analyze(g.model(y), input_shapes={"x": (3, 8, 20, 20)})
    assert result.dense_flops == 2 * (3 * 10 * 10) * (16 * 4 * 9)


def test_a_layer_in_a_loop_counts_every_step():
    g = Graph()
    results = g.op("RNN", g.input("x", ["sequence", 2, 8]), g.random(1, 16, 8), g.random(1, 16, 16), hidden_size=16)
    for shapes, steps in ((None, 128), ({"x": (40, 2, 8)}, 40)):
        assert sparsec.analyze(g.model(results), input_shapes=shapes).dense_flops == 2 * steps * 2 * 16 * (8 + 16)


def test_only_the_layer_whose_channels_were_pruned_is_called_so():
    result = sparsec.analyze(stack(0.5, 0, block=(1, 256)))
    assert [layer.pattern for layer in result.layers] == ["channel", "dense"]
    assert result.predicted_speedup > 1.5


def test_more_zeros_predict_more_speed():
    gains = [sparsec.analyze(stack(sparsity)) for sparsity in (0, 0.7, 0.95)]
    assert 1 == gains[0].predicted_speedup < gains[1].predicted_speedup < gains[2].predicted_speedup
    assert all(gain.predicted_speedup <= gain.theoretical_speedup for gain in gains)


def test_a_what_if_is_what_prune_then_gives(tmp_path):
    model = stack(0, 0, 0, 0, rows=128)
    scattered, blocks, groups = sparsec.analyze(model, what_if=["80%", "4x4@0.8", "2:4"]).what_if
    assert (groups.pattern, groups.sparsity, scattered.sparsity) == ("2:4", 0.5, 0.8)
    assert blocks.predicted_speedup > scattered.predicted_speedup > 1
    sparsec.prune(model, tmp_path / "pruned.onnx", sparsity=0.8, pattern="4x4", compare=False)
    pruned = sparsec.analyze(tmp_path / "pruned.onnx")
    assert (blocks.seconds, blocks.bytes) == (pruned.seconds, pruned.bytes)


@pytest.mark.parametrize(
    ("model", "arguments", "remark"),
    [
        (stack(0, 0), {}, "not pruned"),
        (stack(0.8, 0.8, noise=1e-7), {}, "80% of the weights are tiny but not zero"),
        (stack(0.95, 0, 0.95), {}, "One dense layer, layer1, is"),
        (stack(0.95, 0, 0), {}, "2 dense layers"),
        (stack(0.3, 0.3), {}, "only 30% zeros"),
        (stack(0.9, rows=1), {}, "reading the weights"),
        (stack(0.9), {"format": "dense"}, "that you asked for"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_advice_is_given_only_where_it_applies(model, arguments, remark):
    assert remark in advice(model, **arguments)
    assert remark not in advice(stack(0.9, 0.9))


def test_models_with_no_layer_or_no_nonzero(tmp_path):
    g = Graph()
    assert "no product" in advice(g.model(g.op("Relu", g.input("x", [4]))), report=tmp_path / "a.html")
    assert sparsec.analyze(stack(1), report=tmp_path / "b.html", csv=tmp_path / "b.csv").sparse_flops == 0


def test_an_unknown_argument_is_named():
    with pytest.raises(sparsec.OptionError, match="'formatt'"):
        sparsec.analyze(stack(0), formatt="csr")


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 110), st.integers(1, 110), st.sampled_from([0, 0.1, 0.8, 1]), st.booleans())
def test_pictures_agree_with_a_count_of_each_cell(rows, columns, density, arrives_sparse):
    kept = np.random.default_rng(0).random((rows, columns)) < density
    values = kept.astype(np.float32)
    picture, lengths = picture_of(Matrix(scipy.sparse.coo_array(values) if arrives_sparse else values))
    tall, wide = picture.density.shape
    cells = (np.arange(rows)[:, None] * tall // rows * wide + np.arange(columns) * wide // columns).ravel()
    np.testing.assert_allclose(picture.density.ravel(), np.bincount(cells, kept.ravel()) / np.bincount(cells))
    np.testing.assert_array_equal(picture.corner, kept[:48, :48])
    np.testing.assert_array_equal(lengths, kept.sum(axis=1))
    assert picture.row_lengths.sum() == rows
