from functools import partial

import numpy as np
import pytest

import sparsec
from tests.graphs import Graph, assert_matches_onnxruntime

EXPERTS, FEATURES, HIDDEN = 4, 24, 40


def stack(g, rows, columns, sparsity=0.9):
    return np.stack([g.weight(rows, columns, sparsity) for _ in range(EXPERTS)])


def router(g, x):
    values, chosen = g.op("TopK", g.linear(x, FEATURES, EXPERTS, 0, name="router"), [2], outputs=2)
    return g.op("Softmax", values), chosen


def swiglu(g, both):
    gate, up = g.op("Split", both, axis=-1, num_outputs=2, outputs=2)
    return g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), up)


def gathered(g, x, sparsity):
    """As transformers exports Mixtral."""
    shares, chosen = router(g, x)
    chosen = g.op("Reshape", chosen, [-1, 1])
    rows = g.op("Reshape", g.op("Expand", g.op("Unsqueeze", x, [1]), [1, 2, 1]), [-1, FEATURES])
    for name, outputs, inputs in (("up", 2 * HIDDEN, FEATURES), ("down", FEATURES, HIDDEN)):
        weights = g.op("GatherND", stack(g, outputs, inputs, sparsity), chosen, name=name)
        rows = g.op("Squeeze", g.op("MatMul", weights, g.op("Unsqueeze", rows, [2])), [2])
        rows = g.op("Add", rows, g.op("GatherND", g.random(EXPERTS, outputs), chosen))
        rows = swiglu(g, rows) if name == "up" else rows
    gated = g.op("Mul", g.op("Reshape", rows, [-1, 2, FEATURES]), g.op("Unsqueeze", shares, [2]))
    return g.op("ReduceSum", gated, [1], keepdims=0)


def gathered_by_einsum(g, x, sparsity):
    shares, chosen = router(g, x)
    up = g.op("Gather", stack(g, HIDDEN, FEATURES, sparsity), chosen, name="up")
    down = g.op("Gather", stack(g, FEATURES, HIDDEN, sparsity), chosen, name="down")
    hidden = g.op("Relu", g.op("Einsum", x, up, equation="ti,taoi->tao"))
    return g.op("Einsum", g.op("Einsum", hidden, down, equation="tao,taio->tai"), shares, equation="tai,ta->ti")


def batched(g, x, sparsity):
    shares, chosen = router(g, x)
    gates = g.op(
        "ScatterElements",
        g.op("Expand", g.op("Mul", g.op("ReduceSum", shares, [1]), 0.0), [1, EXPERTS]),
        chosen,
        shares,
        axis=1,
    )
    copies = g.op("Reshape", g.op("Tile", x, [EXPERTS, 1]), [EXPERTS, -1, FEATURES])
    both = g.op(
        "Add",
        g.op("MatMul", copies, stack(g, FEATURES, 2 * HIDDEN, sparsity), name="up"),
        g.random(EXPERTS, 1, 2 * HIDDEN),
    )
    results = g.op("MatMul", swiglu(g, both), stack(g, HIDDEN, FEATURES, sparsity), name="down")
    gated = g.op("Mul", results, g.op("Unsqueeze", g.op("Transpose", gates), [2]))
    return g.op("ReduceSum", gated, [0], keepdims=0)


def mixture(write, tokens="tokens", sparsity=0.9):
    g = Graph()
    return g.model(write(g, g.input("x", [tokens, FEATURES]), sparsity))


def feeds(*counts):
    return [{"x": np.random.default_rng(count).standard_normal((count, FEATURES), np.float32)} for count in counts]


@pytest.mark.parametrize(
    ("write", "tokens"), [(gathered, "tokens"), (gathered, 1), (gathered_by_einsum, "tokens"), (batched, "tokens")]
)
def test_stacked_experts_are_sparse_layers_and_are_routed(write, tokens):
    one, *others = feeds(1, 70, 3) if tokens != 1 else feeds(1)
    module = assert_matches_onnxruntime(mixture(write, tokens), one, *others)
    experts = {layer.name: layer for layer in module.layers if layer.name != "router"}
    assert experts.keys() == {f"{name}/expert{number}" for name in ("up", "down") for number in range(EXPERTS)}
    assert all("routed to it" in layer.reason and layer.sparsity > 0.8 for layer in experts.values())
    assert tokens == 1 or not any(layer.format.startswith("dense") for layer in experts.values())
    ran = [name.partition("/")[0] for kernel in module.time_kernels(one) for name in kernel.layers]
    assert sorted(ran) == ["down", "down", "router", "up", "up"]


@pytest.mark.parametrize("write", [gathered, gathered_by_einsum, batched])
def test_prune_takes_stacked_experts(write, tmp_path):
    result = sparsec.prune(mixture(write, sparsity=0), tmp_path / "pruned.onnx", sparsity=0.75, include=["up", "down"])
    assert [(layer.name, layer.sparsity) for layer in result.layers if not layer.skipped] == [
        ("up", 0.75),
        ("down", 0.75),
    ]


def test_prune_leaves_the_router_alone(tmp_path):
    g = Graph()
    mixed = gathered(g, g.linear(g.input("x", ["tokens", FEATURES]), FEATURES, FEATURES, 0), 0)
    result = sparsec.prune(g.model(g.linear(mixed, FEATURES, 8, 0)), tmp_path / "pruned.onnx", sparsity=0.5)
    assert [layer.skipped for layer in result.layers] == ["first layer", "router", None, None, "last layer"]


def test_a_matrix_for_each_sequence_and_indices_that_wrap_or_fail():
    g = Graph()
    x, chosen = g.input("x", ["batch", "tokens", FEATURES]), g.input("chosen", ["batch"], "int32")
    after = g.op("MatMul", x, g.op("Gather", stack(g, FEATURES, 9), chosen, name="adapters"))
    before = g.op("MatMul", g.op("Gather", stack(g, 9, FEATURES), chosen), g.op("Transpose", x, perm=(0, 2, 1)))
    feed = {"x": g.random(5, 7, FEATURES), "chosen": np.int32([3, -1, 0, -4, 3])}
    module = assert_matches_onnxruntime(g.model(after, before), feed)
    assert len(module.layers) == 2 * EXPERTS
    assert module.run(None, {name: array[:0] for name, array in feed.items()})[0].shape == (0, 7, 9)
    with pytest.raises(sparsec.InputError, match="index 4 is out of range in node 'adapters'"):
        module.run(None, feed | {"chosen": np.int32([0, 1, 2, 3, 4])})


@pytest.mark.parametrize("shape", [[EXPERTS, 5, FEATURES], [5, FEATURES], [2, EXPERTS, 5, FEATURES]])
def test_a_sparse_stack_that_is_no_mixture(shape):
    g = Graph()
    model = g.model(g.op("MatMul", g.input("x", shape), stack(g, FEATURES, HIDDEN)))
    assert len(assert_matches_onnxruntime(model, {"x": g.random(*shape)}).layers) == EXPERTS


def gated_inputs(g, x, sparsity, shift=None):
    """As transformers exports Llama 4."""
    logits = g.linear(x, FEATURES, EXPERTS, 0, name="router")
    values, chosen = g.op("TopK", logits, [1], outputs=2)
    gates = g.op("Sigmoid", g.op("ScatterElements", g.op("Sub", logits, np.inf), chosen, values, axis=1))
    rows = g.op("Mul", g.op("Tile", x, [EXPERTS, 1]), g.op("Reshape", g.op("Transpose", gates), [-1, 1]))
    rows = g.op("Reshape", rows, [EXPERTS, -1, FEATURES])
    hidden = swiglu(g, g.op("MatMul", rows, stack(g, FEATURES, 2 * HIDDEN, sparsity), name="up"))
    results = g.op("MatMul", shift(g, hidden) if shift else hidden, stack(g, HIDDEN, FEATURES, sparsity), name="down")
    results = g.op("Reshape", g.op("Reshape", results, [-1, FEATURES]), [EXPERTS, -1, FEATURES])
    return g.op("ReduceSum", results, [0], keepdims=0)


@pytest.mark.parametrize(("tokens", "sparsity"), [("tokens", 0.9), (1, 0)])
def test_experts_whose_inputs_are_gated_are_routed(tokens, sparsity):
    one, *others = feeds(1, 70) if tokens != 1 else feeds(1)
    module = assert_matches_onnxruntime(mixture(gated_inputs, tokens, sparsity), one, *others)
    ran = [name.partition("/")[0] for kernel in module.time_kernels(one) for name in kernel.layers]
    assert sorted(ran) == ["down", "router", "up"]


@pytest.mark.parametrize("shift", [lambda g, x: g.op("Add", x, g.random(HIDDEN)), lambda g, x: g.op("Sigmoid", x)])
def test_an_expert_that_answers_zeros_runs_on_every_token(shift):
    module = assert_matches_onnxruntime(mixture(partial(gated_inputs, shift=shift), 5), *feeds(5))
    assert not any("routed" in layer.reason for layer in module.layers if "down" in layer.name)
