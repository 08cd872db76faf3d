import numpy as np
import pytest

import sparsec
from sparsec import compiler
from sparsec.options import Options
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.networks import self_attention

PICKS = {
    "first": (lambda g, x: g.op("Gather", x, 0, axis=1), 1),
    "last": (lambda g, x: g.op("Slice", x, [-1], [2**62], [1]), 1),
    "some": (lambda g, x: g.op("Gather", x, np.array([4, 0, 4]), axis=1), 3),
    "features": (lambda g, x: g.op("Gather", x, 0, axis=2), 9),
}


@pytest.mark.parametrize(("pick", "kept"), PICKS.values(), ids=PICKS)
def test_the_last_layers_run_on_the_tokens_that_are_read(pick, kept):
    g = Graph()
    shared = g.linear(g.input("x", [2, 9, 16]), 16, 16, 0.5)
    wide = g.op("Relu", g.linear(g.op("Reshape", shared, [18, 16]), 16, 32, 0.5))
    y = g.layer_norm(g.op("Add", g.op("Reshape", g.linear(wide, 32, 16, 0.5), [2, 9, 16]), shared), 16)
    model = g.model(pick(g, y), shared)
    assert [layer.tokens for layer in compiler.plan(model, Options()).layers] == [18, 2 * kept, 2 * kept]
    assert sparsec.analyze(model).dense_flops == 2 * (18 * 16 * 16 + 2 * kept * 2 * 16 * 32)
    assert_matches_onnxruntime(model, {"x": g.random(2, 9, 16)})


def test_the_last_attention_has_only_the_queries_that_are_read():
    g = Graph()
    x = g.layer_norm(g.input("x", [2, 30, 16]), 16)
    model = g.model(g.op("Gather", g.op("Add", self_attention(g, x, 2, 8), x), 3, axis=1))
    assert [layer.tokens for layer in compiler.plan(model, Options()).layers] == [2, 60, 60, 2]
    assert_matches_onnxruntime(model, {"x": g.random(2, 30, 16)})
