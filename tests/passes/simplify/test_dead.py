import numpy as np
import pytest

from sparsec import compiler
from sparsec.options import Options
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.matrices import n_of_m
from tests.networks import join_heads, split_heads

FEATURES, HIDDEN, HEADS, SIZE = 24, 64, 4, 8


def layer(g, x, inputs, outputs, name, rows=(), columns=(), weight=None):
    """The listed outputs and inputs have no weights. Every output has a bias."""
    weight = g.weight(inputs, outputs, 0) if weight is None else weight
    weight[:, list(rows)], weight[list(columns)] = 0, 0
    return g.op("Add", g.op("MatMul", x, weight, name=name), g.random(outputs))


def shapes(g, *outputs, **extra):
    """Checks the answers, and gives each layer's compiled outputs and inputs."""
    model = g.model(*outputs)
    module = assert_matches_onnxruntime(model, {"x": g.random(2, 5, FEATURES), **extra})
    plans = compiler.plan(model, Options()).layers
    assert [layer.shape for layer in module.layers] == [plan.origin.shape for plan in plans]
    return {plan.origin.name: (plan.pattern.rows, plan.pattern.columns) for plan in plans}


@pytest.fixture
def g():
    graph = Graph()
    graph.input("x", ["b", "t", FEATURES])
    return graph


@pytest.mark.parametrize("activation", ["Relu", "Sigmoid", "Gelu"])
def test_constant_and_unread_neurons_go_and_the_constants_join_the_next_bias(g, activation):
    hidden = g.op(activation, layer(g, "x", FEATURES, HIDDEN, "up", rows=range(0, 40, 2)))
    y = layer(g, hidden, HIDDEN, 10, "down", columns=range(30, 50))
    assert shapes(g, y) == {"up": (29, FEATURES), "down": (10, 29)}


def test_a_removal_spreads_to_the_layers_beyond(g):
    middle = g.weight(HIDDEN, HIDDEN, 0)
    middle[8:, :16] = 0  # these outputs read only neurons that are dead
    middle[56:, :48] = 0  # and these inputs feed only outputs that nothing reads
    first = g.op("Relu", layer(g, "x", FEATURES, HIDDEN, "a", rows=range(8)))
    second = g.op("Tanh", layer(g, first, HIDDEN, HIDDEN, "b", weight=middle))
    y = layer(g, second, HIDDEN, 10, "c", columns=range(48, 64))
    assert shapes(g, y) == {"a": (48, FEATURES), "b": (32, 48), "c": (10, 32)}


def test_both_halves_of_a_gated_layer_shrink(g):
    gate = g.op("Relu", g.op("MatMul", "x", g.weight(FEATURES, HIDDEN, 0) * (np.arange(HIDDEN) >= 16), name="gate"))
    hidden = g.op("Mul", gate, layer(g, "x", FEATURES, HIDDEN, "up", rows=range(20)))
    y = layer(g, hidden, HIDDEN, 10, "down", columns=[63])
    assert shapes(g, y) == {"gate": (47, FEATURES), "up": (47, FEATURES), "down": (10, 47)}


def test_a_neuron_stays_while_any_reader_needs_it(g):
    hidden = g.op("Relu", layer(g, "x", FEATURES, HIDDEN, "up"))
    left, right = (layer(g, hidden, HIDDEN, 10, f"at{at}", columns=range(at, at + 20)) for at in (0, 15))
    assert shapes(g, left, right)["up"] == (59, FEATURES)


@pytest.mark.parametrize("obstacle", ["output", "norm", "residual"])
def test_nothing_goes_when_all_the_features_are_needed(g, obstacle):
    hidden = g.op("Relu", layer(g, "x", FEATURES, HIDDEN, "up", rows=range(32)))
    hidden = g.layer_norm(hidden, HIDDEN) if obstacle == "norm" else hidden
    y = layer(g, hidden, HIDDEN, HIDDEN, "down", columns=range(32))
    outputs = {
        "output": [y, hidden],
        "norm": [y],
        "residual": [g.op("Add", y, hidden)] if obstacle == "residual" else [],
    }
    assert shapes(g, *outputs[obstacle])["up"] == (HIDDEN, FEATURES)


def test_a_layer_that_is_all_dead_keeps_one_neuron(g):
    hidden = g.op("Sigmoid", layer(g, "x", FEATURES, HIDDEN, "up", rows=range(HIDDEN)))
    assert shapes(g, layer(g, hidden, HIDDEN, 10, "down")) == {"up": (1, FEATURES), "down": (10, 1)}


def test_groups_of_two_in_four_go_only_whole(g):
    hidden = g.op("Relu", layer(g, "x", FEATURES, HIDDEN, "up", rows=range(2, 11)))
    y = layer(g, hidden, HIDDEN, 32, "down", weight=n_of_m(g.rng, 32, HIDDEN, 2, 4).T.copy())
    assert shapes(g, y)["down"] == (32, 60)


def attention(g, q, k, v, bias=None):
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=(0, 1, 3, 2)))
    scores = scores if bias is None else g.op("Add", scores, bias)
    return join_heads(g, g.op("MatMul", g.op("Softmax", scores, axis=-1), v), HEADS * SIZE)


def test_heads_with_constant_values_or_no_reader_go(g):
    q, k, v = (
        split_heads(
            g, layer(g, "x", FEATURES, HEADS * SIZE, name, rows=range(8, 20) if name == "v" else ()), HEADS, SIZE
        )
        for name in "qkv"
    )
    context = attention(g, q, k, v, g.input("bias", [1, HEADS, "t", "t"]))
    y = layer(g, context, HEADS * SIZE, 10, "out", columns=range(24, 32))
    expected = dict.fromkeys("qkv", (16, FEATURES)) | {"out": (10, 16)}
    assert shapes(g, y, bias=g.random(1, HEADS, 5, 5)) == expected


def test_heads_go_from_one_layer_that_gives_query_key_and_value(g):
    parts = g.op("Split", layer(g, "x", FEATURES, 3 * HEADS * SIZE, "qkv"), axis=-1, num_outputs=3, outputs=3)
    context = attention(g, *(split_heads(g, part, HEADS, SIZE) for part in parts))
    y = layer(g, context, HEADS * SIZE, 10, "out", columns=range(8, 16))
    assert shapes(g, y) == {"qkv": (72, FEATURES), "out": (10, 24)}


@pytest.mark.parametrize(("keys", "lengths", "removed"), [("s", (3, 0), False), (3, (3,), True)])
def test_constant_values_pass_through_only_where_there_is_a_key(keys, lengths, removed):
    g = Graph()
    x, memory = g.input("x", [1, "t", FEATURES]), g.input("memory", [1, keys, FEATURES])
    projections = [
        layer(g, x, FEATURES, HEADS * SIZE, "q"),
        layer(g, memory, FEATURES, HEADS * SIZE, "k"),
        layer(g, memory, FEATURES, HEADS * SIZE, "v", rows=range(SIZE)),
    ]
    context = attention(g, *(split_heads(g, projection, HEADS, SIZE) for projection in projections))
    model = g.model(layer(g, context, HEADS * SIZE, 10, "out"))
    feeds = [{"x": g.random(1, 5, FEATURES), "memory": g.random(1, length, FEATURES)} for length in lengths]
    reasons = {row.name: row.reason for row in assert_matches_onnxruntime(model, *feeds).layers}
    assert ("dead heads" in reasons["out"]) == removed
