from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.compressible import correlated, perceptron
from tests.graphs import onnxruntime_outputs


@pytest.fixture
def compress(cli, monkeypatch):
    monkeypatch.setattr("sparsec.tools.compression.strategies._MOST_REFITS", 0)
    model, data = perceptron("logits", outputs=8), {"x": correlated(800, 32)}
    onnx.save(model, "model.onnx")
    np.savez("data.npz", **data)
    labels = onnxruntime_outputs(model, data)[0].argmax(axis=1)
    np.savetxt("labels.txt", np.where(np.arange(800) % 2, labels, (labels + 1) % 8), fmt="%d")
    Path("score.py").write_text(
        "import numpy as np\ndef size(run): return abs(run(dict(np.load('data.npz')))[0]).mean()"
    )
    return lambda flags: cli(f"compress model.onnx --data data.npz --no-distil --keep 0.9 {flags}")


def test_labels_give_a_true_score(compress):
    result = compress("--labels labels.txt --json").json
    assert result["original_score"] == pytest.approx(0.5, abs=0.1) and "accuracy" in result["metric"]
    assert result["score"] >= 0.9 * result["original_score"]
    assert Path(result["output"]).name == "model-small.onnx" and Path(result["output"]).exists()


def test_the_report_tells_each_layers_choice_and_the_score(compress):
    prose = compress("--evaluate score.py:size --report page.html").prose
    assert "middle 16,384" in prose and "int8" in prose and "The score is what evaluate gives" in prose
    assert Path("page.html").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--evaluate score.py", "takes FILE:FUNCTION"),
        ("--evaluate absent.py:size", "no file absent.py"),
        ("--evaluate score.py:other", "has no function 'other'"),
        ("--evaluate score.py:size -o score.py", "never overwritten"),
        ("--labels labels.txt -o labels.txt", "never overwritten"),
    ],
)
def test_misuse_is_explained(compress, flags, message):
    outcome = compress(flags)
    assert outcome.status == 2 and message in outcome.err
