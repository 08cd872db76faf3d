from types import SimpleNamespace

import numpy as np
import pytest

from sparsec.frontend.onnx.read import read_model
from sparsec.options import Options
from sparsec.tools.compression.agreement import Output, compare, describe_outputs
from sparsec.tools.compression.allocation import Allocator
from sparsec.tools.compression.judge import Judge, Verdict
from sparsec.tools.compression.prices import Prices
from sparsec.tools.compression.probing import probed
from sparsec.tools.compression.steering import Steering
from sparsec.tools.compression.survey import survey
from tests.compressible import correlated, network_of, perceptron, texts, transformer
from tests.graphs import Graph, onnxruntime_outputs


def test_the_layer_that_matters_less_loses_more():
    g = Graph()
    x = g.input("x", ["batch", 128])
    loud, faint = (g.linear(g.op(curve, x), 128, 128, 0) for curve in ("Tanh", "Sin"))
    network = network_of(g.model(g.op("Add", loud, g.op("Mul", faint, 0.1))))
    batches, outputs = [{"x": g.random(600, 128)}], [Output(g.nodes[-1].output[0], "values", 1.0)]
    prices = Prices(network, batches[0], Options(arch="x86-64-v3", threads=1), lambda: None)
    sensitivity = probed(network, outputs, batches, lambda: None)
    importances = [sensitivity.importance[site][0] for site in network.sites]
    assert importances == pytest.approx([1 / 128, 0.01 / 128], rel=0.01)
    allocator = Allocator(network, survey(network, [], batches, sensitivity, prices.patterns, lambda: None), prices)
    careful, bold = (allocator.within(harm, 1.0) for harm in (0.005, 0.1))
    assert careful.pruning_harm + careful.rounding_harm <= 0.005 and bold.seconds < careful.seconds
    first, second = (careful.targets[site].rule.sparsity for site in network.sites)
    assert first < 0.3 and second > 0.7


@pytest.mark.parametrize(
    ("model", "feeds", "kind"),
    [
        (perceptron("y"), {"x": correlated(4, 32)}, "classes"),
        (perceptron("sentence_embedding"), {"x": correlated(4, 32)}, "embeddings"),
        (perceptron("y", outputs=1), {"x": correlated(4, 32)}, "values"),
        (transformer(), texts(4), "embeddings"),
    ],
)
def test_the_kind_of_an_output_is_told(model, feeds, kind):
    network, answers = network_of(model), {model.graph.output[0].name: onnxruntime_outputs(model, feeds)[0]}
    assert [output.kind for output in describe_outputs(network.source, network.sites, answers)] == [kind]


def test_tokens_agree_without_their_padding():
    old = np.eye(3, dtype=np.float32)[[[0, 1, 2], [0, 1, 2]]]
    new = np.eye(3, dtype=np.float32)[[[0, 1, 0], [0, 0, 0]]]
    feeds = {"attention_mask": np.array([[1, 1, 1], [1, 0, 0]])}
    agreement = compare([Output("y", "tokens", 1.0)], [feeds], [{"y": old}], [{"y": new}])
    assert (agreement.score, agreement.count) == (0.75, 4)


@pytest.mark.parametrize(
    ("read", "pooling"),
    [
        (lambda y, mask: (y * mask[..., None]).sum(1), "mean"),
        (lambda y, mask: y[:, 0], "first"),
        (lambda y, mask: y.max(1), None),
    ],
)
def test_it_is_found_which_tokens_a_score_reads(read, pooling):
    model, feeds = transformer(), texts(8)
    judge = Judge(read_model(model), network_of(model).sites, feeds, None)
    judge.score_by(lambda run: np.abs(read(run(feeds)[0], feeds["attention_mask"])).mean())
    assert (judge.outputs[0].pooling, judge.count) == (pooling, 8)


def steering_for(count):
    return Steering(SimpleNamespace(outputs=[Output("y", "classes", 1.0)], count=count, is_agreement=False), 0.99)


def test_a_small_sample_gets_a_margin():
    near = Verdict(0.0, 0.009, 0.055, 1.0)
    small, large = steering_for(300), steering_for(300_000)
    for steering in (small, large):
        steering.learn(near)
    assert large.accepts(near) and not small.accepts(near)
    assert not large.accepts(Verdict(0.0, 0.0101, 1e-6, 1.0))


def test_a_lucky_score_is_not_believed():
    steering, lucky = steering_for(500), Verdict(0.0, 0.004, 0.2, 1.0)
    for verdict in (Verdict(0.0, 0.02, 0.08, 1.0), Verdict(0.0, 0.035, 0.15, 1.0), lucky):
        steering.learn(verdict)
    assert not steering.accepts(lucky)
    assert 0.02 < steering.limit < 0.08
