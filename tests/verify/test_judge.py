"""Models that have no one right answer, and those that onnxruntime needs help with."""

import numpy as np
import pytest

import sparsec
from sparsec.errors import SparsecWarning, VerificationError
from sparsec.frontend.onnx.read import read_model
from sparsec.verify import judge, verify
from sparsec.verify.reference import Reference
from tests.frontend.onnx.operators.test_control import body
from tests.graphs import Graph
from tests.verify.test_check import Stub, network

pytestmark = pytest.mark.filterwarnings("error")


def noisy(slope):
    g = Graph()
    x = g.input("x", ["rows", 8])
    inner = body(g, lambda: [g.op("RandomUniform", shape=[8], low=2.0, high=3.0, seed=5.0)])
    gain = g.op(
        "If", g.op("Greater", g.op("Size", x), 0), then_branch=inner, else_branch=body(g, lambda: [g.random(8)])
    )
    y = g.op("Mul", g.op("Add", x, g.op("RandomNormalLike", x, scale=3.0)), gain)
    return g.model(g.op("LeakyRelu", g.op("Add", y, g.op("Bernoulli", g.op("Sigmoid", x))), alpha=slope))


def test_a_random_model_is_held_to_its_values():
    with pytest.warns(SparsecWarning, match="is random, so it was compared on one draw"):
        module = sparsec.compile(noisy(0.1))
    feeds = {"x": np.ones((4, 8), np.float32)}
    assert not np.array_equal(module.run(None, feeds), module.run(None, feeds))
    with pytest.raises(VerificationError, match="differs"):
        verify(read_model(noisy(0.11)), module)


def test_outputs_beside_a_draw_that_cannot_be_shared_are_still_checked():
    def model(shift):
        g = Graph()
        x = g.input("x", ["rows", 8])
        return g.model((g.op("Multinomial", x, sample_size=9), "int32"), g.op("Add", x, shift))

    with pytest.warns(SparsecWarning):
        report = verify(read_model(model(1.0)), Stub(model(1.0)))
    assert "'t0_0' depends on random numbers" in report.notes[-1]
    with pytest.raises(VerificationError, match="'t1_0' differs"):
        verify(read_model(model(1.0)), Stub(model(1.1)))


@pytest.mark.parametrize(
    ("factor", "note"), [(1.1, "agrees with the highest level"), (0.95, "could miss a fault"), (2, None)]
)
def test_where_onnxruntimes_levels_disagree(monkeypatch, factor, note):
    class Drifting(Reference):
        def run(self, feeds):
            return {name: array * np.float32(1.1) for name, array in super().run(feeds).items()}

    monkeypatch.setattr(judge, "Reference", Drifting)
    with (
        pytest.warns(SparsecWarning, match=f"optimisation levels.*{note}") if note else pytest.raises(VerificationError)
    ):
        verify(read_model(network()), Stub(network(), lambda y: y * np.float32(factor)))


def test_the_layers_before_a_chaotic_step_are_checked():
    g = Graph()
    hidden = g.linear(g.op("Relu", g.linear(g.input("x", ["rows", 16]), 16, 16)), 16, 16)
    model = g.model(g.linear(g.op("Sin", g.op("Mul", hidden, 1e8), name="chaos"), 16, 16))
    with pytest.warns(SparsecWarning, match="could miss .* 1 of its 2 layers agree; .* Sin node 'chaos'"):
        sparsec.compile(model)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_the_reference_is_exact_for_large_shared_int8_weights(dtype):
    g = Graph()
    values = g.rng.choice(np.int8([-128, 127]), (64, 64))
    x, weight, zero = g.input("x", [4, 64], dtype), g.constant(values), g.constant(np.int8(0))
    outputs = [g.op("MatMulInteger", x, weight, dtype(0), zero), g.op("MatMulInteger", x, g.op("Identity", weight))]
    outputs.append(g.op("QLinearMatMul", x, 1.0, dtype(0), weight, 1.0, zero, 2.0**13, dtype(100)))
    model = g.model((outputs[0], "int32"), (outputs[1], "int32"), (outputs[2], dtype))
    levels = np.full((4, 64), np.iinfo(dtype).max, dtype)
    first, second, rounded = Reference(read_model(model)).run({"x": levels}).values()
    exact = levels.astype(np.int32) @ values
    np.testing.assert_array_equal([first, second], [exact, exact])
    np.testing.assert_array_equal(rounded, np.minimum(np.rint(exact / 2**13) + 100, np.iinfo(dtype).max))


def test_sizes_and_values_are_found_that_go_together():
    g = Graph()
    audio, carried, rate = g.input("a", [None, None]), g.input("b", [2, None, 4]), g.input("rate", [], "int64")
    features = g.op("MatMul", g.op("Abs", audio), g.random(512, 4))
    joined = g.op("Concat", g.op("Unsqueeze", features, [0]), carried, axis=0)
    model = g.model(g.op("Where", g.op("Equal", rate, 16000), joined, 0.0))
    assert verify(read_model(model), Stub(model)).shapes[0] == {"a": (2, 512), "b": (2, 2, 4), "rate": ()}
    with pytest.raises(VerificationError):
        verify(read_model(model), Stub(model, lambda y: y * 2))


def test_a_model_that_explodes_on_normal_values_gets_smaller_ones():
    g = Graph()
    model = g.model(g.op("Exp", g.op("Mul", g.input("x", [500]), 40.0)))
    largest = []
    verify(read_model(model), Stub(model, lambda y: largest.append(y.max()) or y))
    assert 1 < max(largest) < 1e8
