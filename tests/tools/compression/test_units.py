import numpy as np
import pytest

from sparsec.frontend.onnx.read import read_model
from sparsec.tools.compression.network import prepare
from sparsec.tools.compression.units import find_units, without_units
from sparsec.tools.pruning.patterns import Rule, block_means
from sparsec.tools.pruning.refit import Target, refit_layers
from sparsec.tools.pruning.writing import whole_model
from tests.compressible import convolutional, correlated, network_of, perceptron, pictures, texts, transformer
from tests.graphs import Graph, onnxruntime_outputs
from tests.networks import self_attention


@pytest.mark.parametrize(
    ("model", "feeds", "expected"),
    [
        (perceptron, {"x": correlated(4, 32)}, [("neurons", 128), ("neurons", 128)]),
        (transformer, texts(4), [("heads", 4), ("neurons", 128)]),
        (convolutional, pictures(2), [("channels", 48)]),  # the others are read by the residual too
    ],
)
def test_taking_units_out_gives_the_answers_of_zeroing_them(model, feeds, expected):
    network = network_of(model())
    found = find_units(network, feeds)
    assert [(units.kind, units.count(network)) for units in found] == expected
    kept = {units: np.arange(units.count(network)) % 2 == 1 for units in found}
    for units, own in kept.items():
        site = units.consumer
        zeroed = site.tensor_from(network.source, site.weight.matrix(network.source) * units.inputs(own))
        network = network.with_tensors({site.weight.view.tensor: zeroed})
    smaller = without_units(network, {units: np.flatnonzero(own)[::-1] for units, own in kept.items()})
    assert [units.count(smaller) for units in found] == [count // 2 for _, count in expected]
    ours, theirs = (onnxruntime_outputs(whole_model(each.source), feeds)[0] for each in (smaller, network))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_heads_with_a_bias_of_their_own_stay():
    g = Graph()
    model = g.model(self_attention(g, g.input("x", ["batch", 5, 32]), 4, 8, g.constant(g.random(4, 5, 5)), 0))
    assert not find_units(network_of(model), {"x": g.random(2, 5, 32)})


def test_features_that_a_norm_mixes_stay():
    g = Graph()
    model = g.model(g.linear(g.layer_norm(g.linear(g.input("x", ["batch", 32]), 32, 64, 0), 64), 64, 32, 0))
    assert not find_units(network_of(model), {"x": g.random(2, 32)})


def test_an_old_opset_keeps_its_heads():
    g = Graph(opset=11)
    model = g.model(self_attention(g, g.input("x", ["batch", 5, 32]), 4, 8, sparsity=0))
    next(node for node in model.graph.node if node.op_type == "Softmax").attribute[0].i = 3
    feeds = {"x": g.random(2, 5, 32)}
    network = prepare(read_model(model), feeds)
    assert network.source.opsets[""] == 13
    assert [units.kind for units in find_units(network, feeds)] == ["heads"]


def test_neurons_change_places_so_that_their_zeros_form_blocks():
    network, feeds = network_of(perceptron()), {"x": correlated(1000, 32)}
    units = find_units(network, feeds)[0]
    site, rule = units.consumer, Rule("block", 0.5, (1, 4))
    fitted = refit_layers(network.source, {site: Target(rule, reorders=True)}, [feeds])
    before = network.with_tensors(fitted.tensors)
    after = without_units(before, {units: fitted.orders[site]})
    old, new = (np.mean(block_means(np.abs(site.weight.matrix(x.source)), (1, 4)) == 0) for x in (before, after))
    assert old < 0.3 and new == pytest.approx(0.5, abs=0.01)
    ours, theirs = (onnxruntime_outputs(whole_model(each.source), feeds)[0] for each in (after, before))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
