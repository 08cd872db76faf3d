"""Inputs that the usual program refuses, and a general one takes."""

import itertools
import pickle

import numpy as np
import pytest
from onnx import helper

import sparsec
from sparsec.runtime.module import has_general_programs
from tests.frontend.onnx.operators.test_control import body
from tests.graphs import Graph, assert_matches_onnxruntime, onnxruntime_outputs


def squeezed_if_single(g, x, axis):
    """As PyTorch exports squeeze(axis) of a dynamic size."""
    single = g.op("Equal", g.op("Gather", g.op("Shape", x), axis), 1)
    return g.op(
        "If", single, then_branch=body(g, lambda: [g.op("Squeeze", x, [axis])]), else_branch=body(g, lambda: [x])
    )


def with_defaults(g, *outputs, **shapes):
    """Every initializer is an input too."""
    model = g.model(*outputs)
    for tensor in model.graph.initializer:
        shape = shapes.get(tensor.name, list(tensor.dims))
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, shape))
    return model


def test_every_mix_of_sizes_is_broadcast_or_refused_as_in_onnxruntime():
    g = Graph()
    a, b, c = g.input("a", ["n", "m"]), g.input("b", ["n", None]), g.input("c", ["k", 1, "m"])
    chosen = g.op("Where", g.op("Less", a, b), g.op("Max", c, g.random(3)), g.op("ReduceSum", a, [0]))
    expanded = g.op("Expand", a, g.op("Shape", b))
    model = g.model(chosen, expanded, g.op("MatMul", g.op("Unsqueeze", b, [2]), c), g.op("Relu", c))
    module, taken = sparsec.compile(model, verify=False), 0
    for sizes in itertools.product((1, 2), (1, 3), (1, 2, 4), (1, 3), (1, 2), (1, 2, 3)):
        feeds = {"a": g.random(*sizes[:2]), "b": g.random(*sizes[2:4]), "c": g.random(sizes[4], 1, sizes[5])}
        try:
            right = onnxruntime_outputs(model, feeds)
        except Exception:
            with pytest.raises(sparsec.SparsecError, match=r"needs"):
                module.run(None, feeds)
            continue
        taken += 1
        for got, wanted in zip(module.run(None, feeds), right, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-6, strict=True)
    assert taken > 50


def test_the_general_program_shares_the_weights_and_leaves_the_usual_kernels_alone():
    g = Graph()
    x, extra = g.input("x", ["batch", 256]), g.input("extra", [None, 256])
    y = g.linear(g.layer_norm(g.op("Add", g.linear(x, 256, 256), extra), 256), 256, 256, sparsity=0)
    feeds = [{"x": g.random(n, 256), "extra": g.random(m, 256)} for n, m in ((5, 5), (5, 1), (1, 5))]
    module = assert_matches_onnxruntime(g.model(y), *feeds)
    assert "residual" in module.layers[0].fused
    assert all(not kernel.symbol.startswith("loops") for kernel in module.time_kernels(feeds[0]))
    assert len(module._stored.contents["weights.bin"]) < 1.1 * sum(layer.bytes for layer in module.layers)


def test_one_name_for_two_sizes_also_when_they_are_fixed():
    g = Graph()
    model = g.model(g.op("MatMul", g.input("q", ["s", 2]), g.op("Transpose", g.input("k", ["s", 2]))))
    feeds = {"q": g.random(2, 2), "k": g.random(3, 2)}
    assert_matches_onnxruntime(model, feeds)
    assert_matches_onnxruntime(model, feeds, input_shapes={"q": (2, 2), "k": (3, 2)})


def test_a_model_that_assumes_nothing_has_one_program():
    g = Graph()
    x, past = g.input("x", ["batch", "tokens", 4]), g.input("past", ["batch", 2, 4])
    placed = g.op("Add", x, g.op("Slice", g.random(9, 4), [0], g.op("Shape", x, start=1, end=2)))
    assert not has_general_programs(sparsec.compile(g.model(g.op("Concat", past, placed, axis=1)), verify=False))


def test_outputs_take_each_rank_that_the_sizes_give():
    g = Graph()
    x = g.input("x", ["rows", 3, "depth"])
    model = g.model(g.op("Neg", squeezed_if_single(g, squeezed_if_single(g, x, 2), 0)), g.op("Squeeze", x))
    feeds = [{"x": g.random(rows, 3, depth)} for rows in (2, 1, 0) for depth in (4, 1)]
    module = assert_matches_onnxruntime(model, *feeds)
    assert [port.shape for port in module.get_outputs()] == [[None] * 3] * 2


def test_a_rank_that_depends_on_values():
    g = Graph()
    x = g.input("x", [2, 3])
    then, otherwise = body(g, lambda: [g.op("ReduceSum", x, [0], keepdims=0)]), body(g, lambda: [x])
    positive = g.op("Greater", g.op("ReduceSum", x, keepdims=0), 0.0)
    y = g.linear(g.op("If", positive, then_branch=then, else_branch=otherwise), 3, 5, 0)
    assert_matches_onnxruntime(g.model(g.op("Abs", x), y), *({"x": g.random(2, 3) + mean} for mean in (9, -9, 9)))


def test_a_model_that_suits_only_the_unusual_rank():
    g = Graph()
    y = g.op("Gemm", squeezed_if_single(g, g.input("x", [2, "steps", 3]), 1), g.random(3, 4))
    module = assert_matches_onnxruntime(g.model(y), {"x": g.random(2, 1, 3)})
    with pytest.raises(sparsec.SparsecError, match=r"\(If\) needs to take its other branch.*steps = 2"):
        module.run(None, {"x": g.random(2, 2, 3)})


def test_initializers_are_fed_unless_a_layer_would_lose_its_format():
    g = Graph()
    hidden = g.linear(g.input("x", ["rows", 32]), 32, 16, name="pruned")
    y = g.op("Reshape", g.op("Mul", g.linear(hidden, 16, 8, 0), np.float32([2])), [-1, 4])
    model, x = with_defaults(g, y, c4=["length"]), {"x": g.random(3, 32)}
    others = {"c1": g.random(16), "c2": g.random(16, 8), "c4": g.random(8), "c5": np.array([2, -1])}
    feeds = [x, *(x | {name: value} for name, value in others.items()), x | others, x]
    module = pickle.loads(pickle.dumps(assert_matches_onnxruntime(model, *feeds)))
    assert [port.name for port in module.get_inputs()] == ["x"]
    assert [port.name for port in module.get_overridable_initializers()] == ["c1", "c2", "c3", "c4", "c5"]
    assert "bias" in module.layers[0].fused
    with pytest.raises(sparsec.SparsecError, match=r"'c0' cannot be fed: .* 'pruned' .* lose its sparse format"):
        module.run(None, x | {"c0": g.random(32, 16)})
    with pytest.raises(sparsec.SparsecError, match="input 'c1' has size 3 on axis 0"):
        module.run(None, x | {"c1": g.random(3)})
    with pytest.raises(sparsec.SparsecError, match="no input 'c9'"):
        module.run(None, x | others | {"c9": g.random(3)})


def test_an_initializer_that_compiling_needs_says_so():
    g = Graph()
    pieces = g.op("SplitToSequence", g.op("Add", g.input("x", [2, 3]), g.random(3)))
    model, x = with_defaults(g, g.op("SequenceAt", pieces, 1)), {"x": g.random(2, 3)}
    module = assert_matches_onnxruntime(model, x, x | {"c0": g.random(3)})
    with pytest.raises(sparsec.SparsecError, match=r"'c1' cannot be fed: .*SequenceAt.* to be a constant"):
        module.run(None, x | {"c1": np.array(0)})
