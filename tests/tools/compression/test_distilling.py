import numpy as np
import onnx
import pytest

import sparsec
from sparsec.tools.compression.agreement import Output
from sparsec.tools.compression.data import gather
from sparsec.tools.compression.probing import probed
from sparsec.tools.pruning.writing import whole_model
from tests.compressible import (
    convolutional,
    correlated,
    network_of,
    perceptron,
    pictures,
    relative_error,
    texts,
    transformer,
)
from tests.graphs import Graph, onnxruntime_outputs

pytestmark = pytest.mark.ml

CASES = [
    ("Conv", [np.ones((4, 2, 2, 3), "f"), np.ones(4, "f")], {"group": 2, "strides": [2, 1], "auto_pad": "SAME_LOWER"}),
    ("MaxPool", [], {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 0, 0]}),
    ("AveragePool", [], {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
    ("Pad", [[0, 0, 1, 2, 0, 0, 0, 1]], {"mode": "reflect"}),
    ("Pad", [[1, 2], 0.5, [-2]], {}),
    ("Slice", [[-1, 1], [-100, 2**62], [2, -1], [-2, 3]], {}),
    ("Gather", [[[0, -1], [2, 2]]], {"axis": -2}),
    ("Resize", ["", np.array([1, 1, 2, 2], "f")], {"mode": "linear"}),
    ("BatchNormalization", [np.arange(1, 5, dtype="f")] * 4, {}),
    ("InstanceNormalization", [np.arange(4, dtype="f")] * 2, {}),
    ("ReduceL2", [[1, -1]], {"keepdims": 0}),
    ("Unsqueeze", [[-1, 0]], {}),
    ("Reshape", [[0, -1, 8]], {}),
    ("Expand", [[3, 1, 1, 1, 1]], {}),
    ("Clip", ["", 0.3], {}),
    ("Trilu", [1], {"upper": 0}),
    ("HardSigmoid", [], {}),
]


def teacher_of(model, feeds, kind="values"):
    from sparsec.tools.compression.distilling.teacher import Teacher

    network = network_of(model)
    data, _ = gather(network.source, [feeds])
    outputs = [Output(model.graph.output[0].name, kind, 1.0)]
    return Teacher(network, outputs, data.part(32), data.part(0, 32).batches(512)), network, outputs


@pytest.mark.parametrize(("operator", "inputs", "attributes"), CASES)
def test_an_operator_gives_onnxruntimes_answer(operator, inputs, attributes):
    import torch

    from sparsec.tools.compression.distilling.program import Program

    g = Graph()
    feeds = {"x": g.random(2, 4, 6, 16)}
    model = g.model(name := g.op(operator, g.linear(g.input("x", [2, 4, 6, 16]), 16, 16, 0), *inputs, **attributes))
    program = Program(network_of(model), [name], feeds, torch.device("cpu"))
    np.testing.assert_allclose(program.run(feeds)[name], onnxruntime_outputs(model, feeds)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("model", "data", "kind", "left"),
    [
        (transformer, texts, "values", 0.7),
        (convolutional, pictures, "values", 0.7),
        (convolutional, pictures, "classes", 0.97),
    ],
)
def test_distilling_mends_a_pruned_network_and_keeps_its_zeros(monkeypatch, model, data, kind, left):
    monkeypatch.setattr("sparsec.tools.compression.distilling.teacher._MOST_STEPS", 100)
    model, unseen = model(), data(64, 1)
    teacher, dense, _ = teacher_of(model, data(400), kind)
    tensors = (site.weight.view.tensor for site in dense.sites)
    weights = {name: dense.source.constants[name] for name in tensors}
    pruned = dense.with_tensors({name: w * (np.abs(w) > np.quantile(np.abs(w), 0.7)) for name, w in weights.items()})
    mended = teacher.distilled(pruned, 600)
    (theirs,) = onnxruntime_outputs(model, unseen)
    before, after = (
        relative_error(onnxruntime_outputs(whole_model(x.source), unseen)[0], theirs) for x in (pruned, mended)
    )
    assert after < left * before
    assert all(((mended.source.constants[name] == 0) == (pruned.source.constants[name] == 0)).all() for name in weights)


def test_gradients_and_probing_agree_on_how_much_a_layer_matters():
    feeds = {"x": Graph().random(2000, 32)}
    teacher, network, outputs = teacher_of(perceptron(), feeds, "embeddings")
    ours, theirs = teacher.sensitivity(network, [feeds], lambda: None), probed(network, outputs, [feeds], lambda: None)
    for site in network.sites:
        assert ours.importance[site].mean() == pytest.approx(theirs.importance[site].mean(), rel=0.4)


def test_compress_distils(tmp_path, monkeypatch):
    monkeypatch.setattr("sparsec.tools.compression.distilling.teacher._MOST_STEPS", 60)
    monkeypatch.setattr("sparsec.tools.compression.strategies._MOST_ROUNDS", 3)
    model, unseen = perceptron(), {"x": correlated(500, 32, 1)}
    result = sparsec.compress(model, tmp_path / "small.onnx", {"x": correlated(2000, 32)})
    ours, theirs = (onnxruntime_outputs(each, unseen)[0] for each in (onnx.load(result.output), model))
    assert np.mean((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)) >= 0.99
    assert result.attempts[result.chosen].method == "distilled" and result.sparsity > 0.7


def test_a_classifier_is_refitted_first_and_keeps_its_accuracy(tmp_path, monkeypatch):
    monkeypatch.setattr("sparsec.tools.compression.distilling.teacher._MOST_STEPS", 20)
    monkeypatch.setattr("sparsec.tools.compression.strategies._MOST_ROUNDS", 1)
    monkeypatch.setattr("sparsec.tools.compression.strategies._MOST_REFITS", 2)
    model, seen, unseen = perceptron("logits", 4), {"x": correlated(2000, 32)}, {"x": correlated(5000, 32, 1)}
    logits = [onnxruntime_outputs(model, each)[0] for each in (seen, unseen)]
    labels = [(5 * each + np.random.default_rng(0).gumbel(size=each.shape)).argmax(1) for each in logits]
    result = sparsec.compress(model, tmp_path / "small.onnx", seen, labels=labels[0], keep=0.97)
    ours = onnxruntime_outputs(onnx.load(result.output), unseen)[0]
    assert np.mean(ours.argmax(1) == labels[1]) >= 0.97 * np.mean(logits[1].argmax(1) == labels[1])
    assert result.attempts[2].method == "refitted" and result.sparsity > 0.5


def test_a_graph_with_no_gradient_is_refitted_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("sparsec.tools.compression.strategies._MOST_REFITS", 1)
    g = Graph()
    model = g.model(g.op("Softsign", g.linear(g.input("x", ["batch", 32]), 32, 64, 0)))
    result = sparsec.compress(model, tmp_path / "small.onnx", {"x": correlated(500, 32)})
    assert "not distilled, since its operator Softsign" in " ".join(result.advice)
    assert result.attempts[-1].method == "refitted"
