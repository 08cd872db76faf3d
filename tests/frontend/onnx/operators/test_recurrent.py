import numpy as np
import pytest

from tests.graphs import Graph, assert_matches_onnxruntime

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def weights(g, kind, directions, inputs=12, size=9):
    rows = GATES[kind] * size
    matrices = [np.stack([g.weight(width, rows, 0.8).T for _ in range(directions)]) for width in (inputs, size)]
    return *matrices, g.random(directions, 2 * rows, scale=0.3)


def test_both_products_of_an_lstm_are_sparse_layers_at_any_length():
    g = Graph()
    results = g.op("LSTM", g.input("x", ["steps", "batch", 12]), *weights(g, "LSTM", 1), hidden_size=9, outputs=3)
    module = assert_matches_onnxruntime(g.model(*results), {"x": g.random(1, 1, 12)}, {"x": g.random(23, 17, 12)})
    assert [layer.name for layer in module.layers] == ["LSTM0/input", "LSTM0/state"]
    assert all(layer.sparsity > 0.7 for layer in module.layers)


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("LSTM", {"input_forget": 1, "clip": 0.7}),
        ("GRU", {"linear_before_reset": 1}),
        (
            "GRU",
            {
                "activations": ["HardSigmoid", "Softsign"] * 2,
                "activation_alpha": [0.3, 0.1],
                "activation_beta": [0.4, 0.6],
            },
        ),
        ("RNN", {"activations": ["Relu", "Tanh"]}),
    ],
)
def test_both_directions_over_sequences_of_different_lengths(kind, attributes):
    g = Graph()
    x, lengths = g.input("x", ["steps", 3, 12]), g.input("lengths", [3], "int32")
    states = [g.random(2, 3, 9), g.random(2, 3, 9), g.random(2, 27)] if kind == "LSTM" else [g.random(2, 3, 9)]
    inputs = x, *weights(g, kind, 2), lengths, *states
    results = g.op(kind, *inputs, hidden_size=9, direction="bidirectional", outputs=2 + (kind == "LSTM"), **attributes)
    assert_matches_onnxruntime(g.model(*results), {"x": g.random(5, 3, 12), "lengths": np.int32([5, 1, 3])})
