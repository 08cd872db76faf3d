import re
import time

import numpy as np
import onnx
import pytest

import sparsec
from sparsec import progress
from sparsec.tools import compress as module
from tests.compressible import convolutional, correlated, perceptron, pictures, texts, transformer
from tests.graphs import onnxruntime_outputs

DATA = {"x": correlated(1500, 32)}
UNSEEN = {"x": correlated(1000, 32, seed=1)}


@pytest.fixture(autouse=True)
def few_attempts(monkeypatch):
    monkeypatch.setattr("sparsec.tools.compression.strategies._MOST_REFITS", 2)
    monkeypatch.setattr("sparsec.tools.compression.strategies._MOST_ROUNDS", 2)


def cosine(a, b):
    return float(np.mean((a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)))


def test_without_pytorch_it_refits_keeps_the_promise_on_unseen_data_and_reports(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "find_spec", lambda name: None)
    model, output, page, stages = perceptron(opset=11), tmp_path / "small.onnx", tmp_path / "page.html", []
    model.graph.node[0].name = "<script>first"
    with progress.listening(lambda stage, *_: stages.append(stage)):
        result = sparsec.compress(model, output, DATA, keep=0.98, report=page)
    (theirs,), (plain,) = onnxruntime_outputs(model, UNSEEN), onnxruntime_outputs(onnx.load(output), UNSEEN)
    (ours,) = sparsec.compile(output).run(None, UNSEEN)
    assert "cosine" in result.metric and result.original_score == 1
    assert 0.98 <= cosine(ours, theirs) == pytest.approx(result.score, abs=0.004)
    assert cosine(plain, theirs) == pytest.approx(cosine(ours, theirs), abs=1e-3)
    assert result.attempts[result.chosen].method == "refitted" and result.sparsity > 0.5
    assert result.file_bytes < result.original_file_bytes / 2
    assert any("needs PyTorch" in remark for remark in result.advice)
    assert any("best so far" in stage for stage in stages)
    html = page.read_text()
    assert html.count("<circle") == len(result.attempts)
    assert "&lt;script&gt;first" in html and "<script>first" not in html


@pytest.mark.parametrize(("model", "data"), [(transformer, texts), (convolutional, pictures)])
def test_the_reported_score_is_that_of_the_compiled_file(tmp_path, model, data):
    model, unseen = model(), data(64, 1)
    (theirs,) = onnxruntime_outputs(model, unseen)
    real = unseen["attention_mask"] == 1 if "attention_mask" in unseen else slice(None)

    def evaluate(run):
        return cosine(run(unseen)[0][real], theirs[real])

    result = sparsec.compress(
        model, tmp_path / "small.onnx", [data(32, seed) for seed in range(2, 9)], evaluate, 0.97, distil=False
    )
    small, compiled = onnx.load(result.output), sparsec.compile(result.output)
    assert 0.97 <= result.score == pytest.approx(evaluate(lambda feeds: compiled.run(None, feeds)), abs=1e-6)
    assert evaluate(lambda feeds: onnxruntime_outputs(small, feeds)) == pytest.approx(result.score, abs=2e-3)
    assert {node.domain for node in small.graph.node} == {""}
    assert result.sparsity > 0.3


def test_a_score_that_nothing_keeps_gives_the_original(tmp_path):
    model = perceptron()
    (theirs,) = onnxruntime_outputs(model, UNSEEN)

    def exacting(run):
        return 1.0 if np.allclose(run(UNSEEN)[0], theirs, atol=1e-4) else 0.5

    result = sparsec.compress(model, tmp_path / "small.onnx", DATA, exacting, distil=False)
    assert result.score == result.original_score == exacting(lambda x: onnxruntime_outputs(onnx.load(result.output), x))
    assert result.sparsity == 0 and result.speedup > 0


@pytest.mark.parametrize("stage", ["rounding", "refitting"])
def test_ctrl_c_writes_the_best_so_far(tmp_path, stage):
    def interrupt(now, *_):
        if now.startswith(stage):
            raise KeyboardInterrupt

    with progress.listening(interrupt):
        result = sparsec.compress(perceptron(), tmp_path / "small.onnx", DATA, distil=False)
    rounded = any(node.op_type == "QuantizeLinear" for node in onnx.load(result.output).graph.node)
    assert result.interrupted and result.score >= 0.99
    assert rounded == (stage == "refitting") == bool(result.chosen)
    assert rounded or "the original model" in " ".join(result.advice)
    assert [file.name for file in tmp_path.iterdir()] == ["small.onnx"]


def test_it_stops_when_the_time_is_up(tmp_path, monkeypatch):
    real, paused = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real() + 3600 * bool(paused))
    with progress.listening(lambda stage, *_: paused.extend([stage] * stage.startswith("measuring"))):
        result = sparsec.compress(perceptron(), tmp_path / "small.onnx", DATA, distil=False)
    assert len(paused) == 1
    assert [attempt.method for attempt in result.attempts] == ["original", "rounded"]
    assert "More minutes" in " ".join(result.advice)


def test_a_gpu_gets_no_integer_layers(tmp_path):
    result = sparsec.compress(perceptron(), tmp_path / "small.onnx", DATA, target="cuda", arch="sm_80", distil=False)
    assert result.arch == "sm_80" and result.score >= 0.99
    assert {layer.number_type for layer in result.layers} == {"float32"}


def raises(run):
    raise KeyError("no such split")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": {"x": DATA["x"][:5]}}, "too little data: 5 distinct"),
        ({"data": {"x": np.ones((500, 32))}}, "too little data: 1 distinct"),
        ({"data": []}, "the data is empty"),
        ({"data": DATA["x"]}, "must be a list of feeds"),
        ({"data": [DATA, {"y": DATA["x"]}]}, "feed 1 has the keys ['y'], but the model's inputs are ['x']"),
        ({"data": {"x": DATA["x"][:, :9]}}, "has the shape [1500, 9], but the model takes ['batch', 32]"),
        ({"data": {"x": np.where(DATA["x"] > 4, np.nan, DATA["x"])}}, "holds NaN"),
        ({"data": "absent.npz"}, "absent.npz: no such file"),
        ({"evaluate": raises}, "evaluate raised KeyError: 'no such split'"),
        ({"evaluate": lambda run: run({"y": 1})}, "run was given the keys ['y']"),
        ({"evaluate": lambda run: run(UNSEEN)}, "must return one number"),
        ({"evaluate": lambda run: 0.9}, "never called run"),
        ({"evaluate": lambda run: run(UNSEEN)[0].sum() * np.nan}, "the original scores nan"),
        ({"labels": [1, 2]}, "2 labels for 1500 examples"),
        ({"labels": [99] * 1500}, "the classes are 0 to 15"),
        ({"labels": [0] * 1500, "evaluate": raises}, "not both"),
        ({"keep": 99}, "keep must be a share"),
        ({"minutes": 0}, "minutes must be a positive"),
        ({"agreement": "words"}, "agreement must be one of"),
        ({"arch": "z80"}, "unknown CPU architecture"),
        ({"output": "model.onnx"}, "never overwritten"),
        ({"output": "data.npz", "data": "data.npz"}, "never overwritten"),
        ({"report": "model.onnx"}, "never overwritten"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    onnx.save(perceptron(), "model.onnx")
    np.savez("data.npz", **DATA)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(sparsec.SparsecError, match=re.escape(message)):
        sparsec.compress("model.onnx", **{"output": "small.onnx", "data": DATA} | arguments)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
