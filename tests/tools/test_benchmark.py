import csv

import numpy as np
import onnx
import pytest

import sparsec
from sparsec.tools import peer
from tests.graphs import Graph

pytestmark = pytest.mark.filterwarnings("ignore:the times vary")


@pytest.fixture(scope="module")
def model():
    g = Graph()
    return g.model(g.linear(g.input("x", ["batch", 64]), 64, 128))


def test_every_shape_meets_every_thread_count(model, tmp_path):
    shapes = [{"x": (3, 64)}, {"x": (70, 64)}]
    result = sparsec.benchmark(model, input_shapes=shapes, threads=[1, 2], seconds=0.01, csv=tmp_path / "cases.csv")
    assert [(case.input_shapes, case.threads) for case in result.cases] == [(s, n) for s in shapes for n in (1, 2)]
    last = result.cases[-1]
    assert last.speedup == last.onnxruntime.median / last.sparsec.median
    assert last.items_per_second == 70 / last.sparsec.median
    assert last.sparsec.fastest <= last.sparsec.median <= last.sparsec.p95 <= last.sparsec.p99
    assert result.onnx_file_bytes == pytest.approx(model.ByteSize(), rel=0.01)
    # Neither is charged for this process, which holds the compiler too.
    assert 1e7 < result.memory.peak_bytes < result.onnxruntime_memory.peak_bytes < 1.5e8
    row = list(csv.DictReader((tmp_path / "cases.csv").read_text().splitlines()))[-1]
    assert (row["input_shapes"], float(row["sparsec_median"])) == ("x:70x64", last.sparsec.median)


def test_a_fixed_module_is_timed_at_its_own_shapes(model):
    module = sparsec.compile(model, input_shapes={"x": (9, 64)}, verify=False)
    (case,) = sparsec.benchmark(model, module, seconds=0.01, memory=False).cases
    assert case.input_shapes == {"x": (9, 64)}


def test_real_inputs_and_a_file_newer_than_onnxruntime(model):
    newest = onnx.ModelProto.FromString(model.SerializeToString())
    newest.ir_version = onnx.IR_VERSION
    (case,) = sparsec.benchmark(newest, inputs={"x": np.ones((5, 64))}, seconds=0.01, memory=False).cases
    assert case.input_shapes == {"x": (5, 64)}
    assert case.onnxruntime.runs >= 5


def test_a_model_that_onnxruntime_refuses_is_timed_alone(model, monkeypatch):
    monkeypatch.setattr(peer, "onnxruntime_session", lambda *_: onnx.load_from_string(b"\xff"))
    with pytest.warns(sparsec.SparsecWarning, match="not timed"):
        (case,) = sparsec.benchmark(model, seconds=0.01, memory=False).cases
    assert (case.onnxruntime, case.speedup) == (None, None)
    assert case.sparsec.runs >= 5
