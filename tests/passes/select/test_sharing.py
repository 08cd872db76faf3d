import numpy as np
import pytest

from tests.frontend.onnx.operators.test_control import body
from tests.graphs import Graph, assert_matches_onnxruntime


@pytest.mark.parametrize("sparsity", [0, 0.9])
def test_a_weight_of_both_branches_is_stored_once(sparsity):
    g = Graph()
    x, weight = g.input("x", ["tokens", 256]), g.constant(g.weight(256, 512, sparsity))
    one = body(g, lambda: [g.op("MatMul", g.op("ReduceSum", x, [0]), weight)])
    many = body(g, lambda: [g.op("MatMul", g.op("Concat", x, x, axis=0), weight)])
    y = g.op("If", g.input("flag", [], "bool"), then_branch=one, else_branch=many)
    feeds = [{"x": g.random(40, 256), "flag": np.array(flag)} for flag in (True, False)]
    module = assert_matches_onnxruntime(g.model(y), *feeds)
    assert len(module._stored.contents["weights.bin"]) < 1.1 * module.layers[0].bytes
