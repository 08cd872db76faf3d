import numpy as np
import pytest

import sparsec
from sparsec.errors import SparsecWarning
from sparsec.frontend.onnx.read import read_model
from sparsec.tools.timing import onnxruntime_session
from sparsec.verify import verify
from sparsec.verify.reference import Reference
from sparsec.verify.sensitivity import excusable_rms
from tests.quantised_graphs import QuantisedGraph

FEED = {"ids": np.arange(128)}


def chaotic(layers, seed=0, gain=0.73):
    """One feature is far larger than the rest, as in transformers, so the grid is coarse."""
    g = QuantisedGraph(seed)
    x = g.op("Gather", g.random(128, 96), g.input("ids", (128,), "int64"))
    for _ in range(layers):
        outlier = g.op("Add", x, np.eye(1, 96, dtype=np.float32)[0] * 12.1)
        x = g.layer_norm(
            g.op("Sin", g.op("Mul", g.dynamic_linear(outlier, 96, 96, sparsity=0, dtype="uint8", zero=128), gain)), 96
        )
    return g.model(x)


def excusable(model):
    source = read_model(model)
    ((name, want),) = Reference(source).run(FEED).items()
    return excusable_rms(source, FEED, name, want)


def test_only_a_deep_model_is_excused():
    assert excusable(chaotic(1)) < 0.02
    assert excusable(chaotic(14)) > 0.3


def test_a_deep_model_passes_and_another_models_answer_does_not():
    module = onnxruntime_session(chaotic(14, gain=0.73001), 1)
    with pytest.warns(SparsecWarning, match="could miss a fault"):
        assert verify(read_model(chaotic(14)), module, FEED).outputs[0].relative_rms > 0.15
    with pytest.raises(sparsec.SparsecError, match="differs from onnxruntime"):
        verify(read_model(chaotic(14, seed=1)), module, FEED)
