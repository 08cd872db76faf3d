from itertools import islice

import onnxruntime

import sparsec
from examples.generate import generate
from tests.graphs import Graph
from tests.networks import LOWEST, join_heads, split_heads

HEADS, SIZE, VOCABULARY = 2, 16, 300
FEATURES = HEADS * SIZE


def decoder():
    g = Graph()
    ids, positions = (g.input(name, ["batch", "sequence"], "int64") for name in ("input_ids", "position_ids"))
    mask = g.input("attention_mask", ["batch", "total"], "int64")
    x = g.op(
        "Add", g.op("Gather", g.random(VOCABULARY, FEATURES), ids), g.op("Gather", g.random(64, FEATURES), positions)
    )
    q, *new = (split_heads(g, g.linear(x, FEATURES, FEATURES, 0.7), HEADS, SIZE) for _ in range(3))
    present = []
    for part, own in zip(("key", "value"), new, strict=True):
        g.op("Concat", g.input(f"past_key_values.0.{part}", ["batch", HEADS, "past", SIZE]), own, axis=2)
        g.nodes[-1].output[0] = f"present.0.{part}"
        present += g.nodes[-1].output
    scores = g.op("MatMul", q, g.op("Transpose", present[0], perm=(0, 1, 3, 2)))
    later = g.op(
        "Less", g.op("Unsqueeze", g.op("Add", positions, 1), [1, 3]), g.op("Unsqueeze", g.op("CumSum", mask, 1), [1, 2])
    )
    weights = g.op("Softmax", g.op("Where", later, LOWEST, scores), axis=-1)
    x = g.layer_norm(g.op("Add", x, join_heads(g, g.op("MatMul", weights, present[1]), FEATURES)), FEATURES)
    g.linear(x, FEATURES, VOCABULARY, 0.0, bias=False)
    g.nodes[-1].output[0] = "logits"
    return g.model("logits", *present)


def test_it_generates_what_onnxruntime_does():
    model, prompt = decoder(), [5, 17, 250, 9, 9, 31]
    engines = sparsec.compile(model), onnxruntime.InferenceSession(model.SerializeToString())
    ours, theirs = (list(islice(generate(engine, prompt), 30)) for engine in engines)
    assert ours == theirs
    assert len(set(ours)) > 5
