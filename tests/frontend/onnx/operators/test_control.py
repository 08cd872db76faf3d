import numpy as np
import pytest
from onnx import helper

import sparsec
from tests.graphs import Graph, assert_matches_onnxruntime


def body(g, build, **inputs):
    """A subgraph of the nodes that `build` adds. Each input is (shape, dtype)."""
    outer = list(g.nodes)
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        for name, (shape, dtype) in inputs.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(g.op("Identity", name)) for name in build(*inputs)]
    inner = g.nodes[len(outer) :]
    # Graph names values by their position, so the subgraph's nodes leave unused ones in their places.
    g.nodes[len(outer) :] = [helper.make_node("Constant", [], [f"unused_{n.output[0]}"], value_int=0) for n in inner]
    return helper.make_graph(inner, "body", ports, outputs)


def test_branches_hold_layers_and_may_differ_in_shape():
    g = Graph()
    x, flag = g.input("x", ["rows", 16]), g.input("flag", [1], "bool")
    then = body(g, lambda: [g.op("Relu", g.linear(x, 16, 24, name="wide"))])
    otherwise = body(g, lambda: [g.linear(g.op("Concat", x, x, axis=0), 16, 24, name="tall")])
    y = g.linear(g.op("If", flag, then_branch=then, else_branch=otherwise), 24, 8, name="after")
    feeds = [{"x": g.random(5, 16), "flag": np.array([taken])} for taken in (True, False)]
    module = assert_matches_onnxruntime(g.model(y), *feeds)
    assert sorted(layer.name for layer in module.layers) == ["after", "tall", "wide"]


def test_what_a_branch_needs_is_checked_only_when_it_runs():
    g = Graph()
    x = g.input("x", ["length"])
    then = body(g, lambda: [g.op("Reshape", x, [2, 3])])
    otherwise = body(g, lambda: [g.op("Unsqueeze", x, [0])])
    y = g.op("If", g.op("Greater", g.op("Size", x), 4), then_branch=then, else_branch=otherwise)
    module = assert_matches_onnxruntime(g.model(y), {"x": g.random(6)}, {"x": g.random(3)})
    with pytest.raises(sparsec.SparsecError, match="Reshape"):
        module.run(None, {"x": g.random(7)})


def test_a_loop_stops_on_its_condition_while_a_value_grows_and_two_swap():
    g = Graph()
    x, limit = g.input("x", [2]), g.input("limit", [])

    def step(number, _going, first, second, history):
        total = g.op("Add", first, second)
        going = g.op("Less", g.op("ReduceMax", total, keepdims=0), limit)
        return [going, second, total, g.op("Concat", history, first, axis=0), g.op("Cast", number, to=1)]

    carried = {"first": ([2], "float32"), "second": ([2], "float32"), "history": ([None], "float32")}
    steps = body(g, step, number=([], "int64"), going=([], "bool"), **carried)
    results = g.op("Loop", 9, True, x, g.op("Abs", x), x, body=steps, outputs=4)
    feeds = [{"x": np.float32([1, 2]), "limit": np.array(limit, np.float32)} for limit in (0, 20, 1e6)]
    assert_matches_onnxruntime(g.model(*results), *feeds)


def test_a_failure_ends_a_long_loop():
    g = Graph()
    x = g.input("x", [3])

    def step(number, going, total):
        return [going, g.op("Add", total, g.op("Gather", x, number))]

    steps = body(g, step, number=([], "int64"), going=([], "bool"), total=([], "float32"))
    module = sparsec.compile(g.model(g.op("Loop", g.input("count", [], "int64"), "", 0.0, body=steps)), verify=False)
    assert [module.run(None, {"x": [1, 2, 4], "count": count})[0] for count in (0, 3)] == [0, 7]
    with pytest.raises(sparsec.SparsecError, match="index 3 is out of range"):
        module.run(None, {"x": [1, 2, 4], "count": 2**39})


def test_scan_along_other_axes_and_backwards():
    g = Graph()
    x = g.input("x", [2, "steps"])
    steps = body(
        g,
        lambda total, row: [g.op("Add", total, row), g.op("Mul", total, row)],
        total=([2], "float32"),
        row=([2], "float32"),
    )
    settings = {
        "scan_input_axes": [1],
        "scan_input_directions": [1],
        "scan_output_axes": [1],
        "scan_output_directions": [1],
    }
    results = g.op("Scan", g.random(2), x, body=steps, num_scan_inputs=1, outputs=2, **settings)
    assert_matches_onnxruntime(g.model(*results), {"x": g.random(2, 5)})


def test_a_loop_that_builds_a_sequence_is_unrolled():
    g = Graph()
    rows = g.op("SplitToSequence", g.input("x", [3, "width"]), keepdims=0)

    def step(number, going, built):
        return [going, g.op("SequenceInsert", built, g.op("Neg", g.op("SequenceAt", rows, number)), 0)]

    steps = body(g, step, number=([], "int64"), going=([], "bool"), built=(None, "float32"))
    steps.input[2].CopyFrom(helper.make_tensor_sequence_value_info("built", 1, None))
    built = g.op("Loop", g.op("SequenceLength", rows), True, g.op("SequenceEmpty"), body=steps)
    assert_matches_onnxruntime(g.model(g.op("ConcatFromSequence", built, axis=1, new_axis=1)), {"x": g.random(3, 4)})
