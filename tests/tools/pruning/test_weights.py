import numpy as np
import onnx
import pytest
from scipy import fft, signal

import sparsec
from tests.graphs import Graph


def pruned(g, outputs, tmp_path, **options):
    result = sparsec.prune(g.model(*outputs), tmp_path / "pruned.onnx", compare=False, **options)
    tensors = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(tmp_path / "pruned.onnx").graph.initializer}
    return {layer.name: layer for layer in result.layers}, tensors


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3)])
@pytest.mark.parametrize("directions", [1, 2])
def test_recurrent_weights_are_pruned_along_their_inputs(tmp_path, kind, gates, directions):
    g = Graph()
    weights = [g.constant(g.random(directions, gates * 16, inputs)) for inputs in (24, 16)]
    direction = ("forward", "bidirectional")[directions - 1]
    y = g.op(kind, g.input("x", ["steps", 2, 24]), *weights, hidden_size=16, direction=direction, name="cell")
    layers, tensors = pruned(g, [y], tmp_path, pattern="2:4", calibration={"x": g.random(5, 2, 24)})
    assert [layer.sparsity for layer in layers.values()] == [0.5, 0.5]
    for name in weights:
        assert (np.count_nonzero(tensors[name].reshape(-1, 4), axis=1) == 2).all()
    assert {layer.sparsity for layer in sparsec.compile(tmp_path / "pruned.onnx").layers} == {0.5}


def test_a_weight_of_einsum_is_found(tmp_path):
    g = Graph()
    weight = g.constant(g.random(16, 3, 8))
    y = g.op("Einsum", g.input("x", [5, 16]), weight, equation="ti,ihd->thd")
    _, tensors = pruned(g, [y], tmp_path, pattern="2:4", include="*")
    assert (np.count_nonzero(tensors[weight].reshape(4, 4, -1), axis=1) == 2).all()


def test_a_model_that_cannot_be_compiled_is_pruned_all_the_same(tmp_path):
    g = Graph()
    weights = [g.constant(g.random(16, 12)), g.constant(g.random(8, 12))]
    x = g.op("Unheard", g.op("MatMul", g.input("x", [5, 16]), weights[0]), domain="custom")
    _, tensors = pruned(g, [g.op("MatMul", x, g.op("Transpose", weights[1]))], tmp_path, pattern="2:4", include="*")
    for matrix in (tensors[weights[0]].T, tensors[weights[1]]):
        assert (np.count_nonzero(matrix.reshape(-1, 4), axis=1) == 2).all()


def test_fourier_bases_and_filterbanks_are_left_alone_and_learnt_weights_are_not(tmp_path):
    g = Graph()
    waves = np.fft.rfft(np.eye(128), axis=0) * signal.get_window("hann", 128)
    basis = np.float32(np.concatenate([waves.real, waves.imag]))[:, None]
    filters = np.float32(np.maximum(1 - np.abs(np.arange(130) - np.geomspace(4, 120, 40)[:, None]) / 4, 0))
    x = g.op("Conv", g.input("x", [1, 1, 400]), g.random(1, 1, 3), name="first")
    x = g.op("MatMul", filters, g.op("Conv", x, basis, strides=[64], name="stft"), name="mel")
    x = g.op("MatMul", np.float32(fft.dct(np.eye(40), axis=0)), x, name="dct")
    x = g.op("MatMul", np.abs(g.random(64, 40)), x, name="learnt")
    layers, _ = pruned(g, [g.op("MatMul", g.random(4, 64), x, name="last")], tmp_path, sparsity=0.5)
    reasons = [layers[name].skipped for name in ("stft", "mel", "dct", "learnt")]
    assert reasons == ["fixed Fourier basis", "fixed filterbank", "fixed Fourier basis", None]


def test_a_global_ranking_empties_no_layer_and_names_a_starved_one(tmp_path):
    g = Graph()
    x = g.input("x", [2, 64])
    for name, scale in (("large", 1), ("small", 1e-4), ("other", 1)):
        x = g.op("MatMul", x, g.random(64, 64) * np.float32(scale), name=name)
    with pytest.warns(sparsec.SparsecWarning, match="nearly empty, 'small'"):
        layers, _ = pruned(g, [x], tmp_path, sparsity=0.8, global_ranking=True, include="*")
    assert layers["small"].sparsity == pytest.approx(0.996, abs=1e-3)
    assert np.mean([layer.sparsity for layer in layers.values()]) == pytest.approx(0.8, abs=1e-3)


@pytest.mark.parametrize(
    ("shapes", "said"),
    [
        ({"x": (4, 8)}, "lack 'y'"),
        ({"x": (4, 8), "y": (4, 8), "label": (4,)}, "have 'label'"),
        ({"x": (4, 8), "y": (4, 9)}, "'y' has 9 along axis 1, and the model takes 8"),
        ({"x": (8,), "y": (4, 8)}, "'x' has 1 axes"),
        ({"x": (4, 8), "y": (5, 8)}, "'y' has 5 along axis 0"),
    ],
)
def test_an_error_in_the_calibration_inputs_names_the_key_or_the_axis(tmp_path, shapes, said):
    g = Graph()
    y = g.op("MatMul", g.op("Add", g.input("x", ["batch", 8]), g.input("y", ["batch", 8])), g.random(8, 8))
    with pytest.raises(sparsec.InputError, match=said):
        pruned(g, [y], tmp_path, sparsity=0.5, include="*", calibration={n: np.ones(s) for n, s in shapes.items()})
