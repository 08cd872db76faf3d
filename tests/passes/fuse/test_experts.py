import numpy as np
import pytest

from tests.graphs import Graph, assert_matches_onnxruntime

EXPERTS, FEATURES, HIDDEN = 4, 40, 72
ROUTED = "routed to it"


def top_gates(g, logits, k):
    values, chosen = g.op("TopK", logits, [k], outputs=2)
    return g.op("ScatterElements", g.op("Mul", logits, 0.0), chosen, g.op("Softmax", values), axis=-1)


def masked_gates(g, logits, _k):
    best = g.op("ReduceMax", logits, [-1])
    return g.op("Softmax", g.op("Where", g.op("Less", logits, best), -np.inf, logits))


def soft_gates(g, logits, _k):
    return g.op("Softmax", logits)


def mixture(shape, route, k=2, keep_first=False):
    g = Graph()
    x = g.input("x", [*shape, FEATURES])
    gates, total, results = route(g, g.linear(x, FEATURES, EXPERTS, 0, name="router"), k), x, []
    for number in range(EXPERTS):
        gate = g.linear(x, FEATURES, HIDDEN, 0.7, name=f"gate{number}")
        hidden = g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), g.linear(x, FEATURES, HIDDEN, 0.7))
        results.append(g.linear(hidden, HIDDEN, FEATURES, 0.7, name=f"down{number}"))
        weight = g.op("Unsqueeze", g.op("Gather", gates, number, axis=-1), [-1])
        total = g.op("Add", total, g.op("Mul", *(results[-1], weight)[:: 1 - 2 * (number % 2)]))
    return g.model(total, *results[:keep_first])


def feeds(*shapes):
    return [{"x": np.random.default_rng(0).standard_normal((*shape, FEATURES), np.float32)} for shape in shapes]


def experts_run(module, feed):
    return sum("down" in name for kernel in module.time_kernels(feed) for name in kernel.layers)


@pytest.mark.parametrize(("route", "k"), [(top_gates, 2), (masked_gates, 1)])
def test_one_token_runs_only_its_experts(route, k):
    (feed,) = feeds((1,))
    module = assert_matches_onnxruntime(mixture([1], route, k), feed)
    assert experts_run(module, feed) == k
    assert [ROUTED in layer.reason for layer in module.layers] == [False] + [True] * 3 * EXPERTS


def test_any_number_of_tokens():
    few, *many = feeds((1, 1), (2, 70), (3, 5), (2, 0))
    module = assert_matches_onnxruntime(mixture(["b", "t"], top_gates), few, *many[:2])
    assert (experts_run(module, few), experts_run(module, many[0])) == (2, EXPERTS)
    assert module.run(None, many[2])[0].shape == (2, 0, FEATURES)


def test_results_that_are_stacked_before_they_meet_their_gates():
    g = Graph()
    x = g.input("x", ["tokens", FEATURES])
    gates = g.op("Unsqueeze", top_gates(g, g.linear(x, FEATURES, EXPERTS, 0), 2), [2])
    results = [g.op("Unsqueeze", g.linear(x, FEATURES, 9, 0.5, name=f"down{n}"), [1]) for n in range(EXPERTS)]
    model = g.model(g.op("ReduceSum", g.op("Mul", g.op("Concat", *results, axis=1), gates), [1]))
    one, many = feeds((1,), (20,))
    assert experts_run(assert_matches_onnxruntime(model, one, many), one) == 2


def test_separate_experts_whose_inputs_are_gated():
    g = Graph()
    x = total = g.input("x", ["tokens", FEATURES])
    gates = top_gates(g, g.linear(x, FEATURES, EXPERTS, 0), 2)
    for number in range(EXPERTS):
        hidden = g.linear(g.op("Mul", x, g.op("Gather", gates, [number], axis=1)), FEATURES, HIDDEN, bias=False)
        total = g.op("Add", total, g.linear(g.op("Gelu", hidden), HIDDEN, FEATURES, name=f"down{number}", bias=False))
    one, many = feeds((1,), (20,))
    assert experts_run(assert_matches_onnxruntime(g.model(total), one, many), one) == 2


def test_the_result_of_a_gated_input_may_have_any_readers():
    """A generated kernel, two readers at once, and the model's caller."""
    g = Graph()
    x = g.input("x", ["tokens", FEATURES])
    gates = top_gates(g, g.linear(x, FEATURES, EXPERTS, 0), 2)
    rows = [g.op("Mul", x, g.op("Gather", gates, [number], axis=1)) for number in range(EXPERTS)]
    first, second, *others = (
        g.linear(own, FEATURES, HIDDEN, name=f"down{n}", bias=False) for n, own in enumerate(rows)
    )
    model = g.model(g.op("Pad", first, [0, 1, 0, 1], mode="reflect"), g.op("Exp", second), second, *others)
    one, many = feeds((1,), (20,))
    assert experts_run(assert_matches_onnxruntime(model, one, many), one) == 2


def test_a_soft_mixture_is_left_alone():
    module = assert_matches_onnxruntime(mixture([3], soft_gates), *feeds((3,)))
    assert not any(ROUTED in layer.reason for layer in module.layers)


def test_an_expert_whose_result_is_needed_elsewhere_runs_on_all_tokens():
    module = assert_matches_onnxruntime(mixture([3], top_gates, keep_first=True), *feeds((3,)))
    routed = {layer.name for layer in module.layers if ROUTED in layer.reason}
    assert {"down1", "gate3"} <= routed
    assert not {"down0", "gate0"} & routed


@pytest.mark.parametrize(
    "attributes",
    [
        {"activation_type": "relu"},
        {"activation_type": "gelu", "normalize_routing_weights": 1},
        {
            "activation_type": "swiglu",
            "swiglu_fusion": 1,
            "swiglu_limit": 1.0,
            "activation_alpha": 1.7,
            "activation_beta": 1.0,
        },
    ],
    ids=lambda attributes: attributes["activation_type"],
)
def test_onnxruntimes_operator(attributes):
    g, width = Graph(), HIDDEN * (1 + ("swiglu_fusion" in attributes))
    up, down = (
        np.stack([g.weight(inputs, outputs, 0.7).T for _ in range(EXPERTS)])
        for inputs, outputs in ((FEATURES, width), (HIDDEN, FEATURES))
    )
    x, scores = g.input("x", ["tokens", FEATURES]), g.input("scores", ["tokens", EXPERTS])
    parameters = (up, g.random(EXPERTS, width), down, g.random(EXPERTS, FEATURES))
    model = g.model(g.op("MoE", x, scores, *parameters, name="moe", domain="com.microsoft", k=2, **attributes))
    one, many = ({"x": g.random(count, FEATURES), "scores": g.random(count, EXPERTS)} for count in (1, 30))
    many["scores"][0] = 1  # a tie
    module = assert_matches_onnxruntime(model, one, many)
    assert experts_run(module, one) == 2
