"""Plain operators through the default schedules, with dynamic shapes, against onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto

import sparsec
from tests.graphs import Graph, assert_matches_onnxruntime

SHAPES = [(1, 1, 1), (2, 7, 9), (3, 33, 70), (2, 19, 2100)]  # the last is threaded, and wider than a chunk


def check(g, *outputs, shapes=SHAPES, **options):
    feeds = [{"x": g.random(*shape)} for shape in shapes]
    return assert_matches_onnxruntime(g.model(*outputs), *feeds, threads=2, **options)


@pytest.fixture
def g():
    graph = Graph()
    graph.input("x", ["batch", "rows", "columns"])
    return graph


def test_a_chain_of_elementwise_operators_is_one_kernel(g):
    y = g.op("Mul", g.op("Erf", g.op("Add", "x", 0.5)), 3.0)
    module = check(g, g.op("Tanh", g.op("Sub", g.op("Sigmoid", g.op("Exp", y)), 1.0)))
    assert len(module.time_kernels({"x": g.random(1, 2, 3)})) == 1


def test_broadcasts_and_selections(g):
    column, row = g.op("ReduceMax", "x", [2]), g.op("ReduceMean", "x", [0, 1])
    chosen = g.op("Where", g.op("Greater", "x", row), column, g.op("Relu", "x"))
    check(g, chosen, g.op("Min", row, column), (g.op("Cast", g.op("Mul", "x", 9.0), to=TensorProto.INT32), "int32"))


def test_softmax_along_each_axis(g):
    check(g, *(g.op(kind, "x", axis=axis) for kind in ("Softmax", "LogSoftmax") for axis in (1, 2)))


def test_reductions(g):
    kinds = ("ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceL2")
    outputs = [g.op(kind, "x", axes, keepdims=0) for kind in kinds for axes in ([2], [1])]
    check(g, *outputs, (g.op("ArgMax", "x", axis=2), "int64"), g.op("CumSum", "x", 1))


def test_norms():
    g = Graph(opset=23)
    x = g.op("Add", g.input("x", ["batch", 6, 37]), 20.0)
    outputs = [
        g.layer_norm(x, 37),
        g.op("RMSNormalization", x, g.random(37)),
        g.op("InstanceNormalization", x, g.random(6), g.random(6)),
        g.op("GroupNormalization", x, g.random(6), g.random(6), num_groups=3),
        g.op("BatchNormalization", x, g.random(6), g.random(6), g.random(6), np.abs(g.random(6))),
    ]
    check(g, *outputs, shapes=[(1, 6, 37), (200, 6, 37)], tolerance=1e-4)


def test_batched_products_broadcast(g):
    turned = g.op("Transpose", "x", perm=[0, 2, 1])
    first = g.op("Slice", turned, [0], [1], [0])
    check(g, g.op("MatMul", "x", turned), g.op("MatMul", "x", first), shapes=[*SHAPES, (2, 200, 17)])


def test_movement(g):
    outputs = [g.op("Transpose", "x", perm=order) for order in ([1, 0, 2], [2, 0, 1], [2, 1, 0], [0, 2, 1])]
    outputs += [g.op("Concat", "x", g.op("Neg", "x"), axis=axis) for axis in (0, 2)]
    outputs += [g.op("Slice", "x", [-1], [-(2**62)], [2], [-2]), g.op("Pad", "x", [0, 1, 2, 0, 3, 1], 7.0)]
    check(g, *outputs, g.op("Tile", "x", [1, 2, 2]), g.op("Trilu", "x"))


def test_top_k(g):
    values, places = g.op("TopK", "x", [5], outputs=2)
    check(g, values, (places, "int64"), shapes=SHAPES[1:])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_top_k_of_long_lines_keeps_ties_in_order(dtype):
    g = Graph()
    x, outputs = g.input("x", ["rows", "columns"], dtype), []
    for k, attributes in ((1, {}), (70, {}), (9, {"largest": 0}), (3, {"axis": 0})):
        values, places = g.op("TopK", x, [k], outputs=2, **attributes)
        outputs += [(values, dtype), (places, "int64")]
    ramp = np.arange(3 * 700).reshape(3, -1) - 999
    feeds = [g.rng.integers(-40, 40, (4, 3000)), ramp, -ramp, g.random(3, 70) * 1e8]
    assert_matches_onnxruntime(g.model(*outputs), *({"x": x.astype(dtype)} for x in feeds))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_short_lines_and_whole_sorts_keep_ties_and_extremes_in_order(dtype):
    g = Graph()
    x, k = g.input("x", ["rows", "columns"], dtype), g.input("k", [1], "int64")
    first, whole = g.op("TopK", x, [2], outputs=2), g.op("TopK", x, k, outputs=2, largest=0)
    limits = np.finfo(dtype) if dtype == "float32" else np.iinfo(dtype)
    pools = np.arange(-3, 4), np.arange(-999, 99999, 7), [limits.min, limits.max, 0, -1], [5]
    lines = [np.stack([g.rng.choice(np.array(pool, dtype), n) for pool in pools]) for n in (2, 16, 17, 128, 129, 999)]
    model = g.model((first[1], "int64"), (whole[0], dtype), (whole[1], "int64"))
    assert_matches_onnxruntime(model, *({"x": x, "k": np.array(x.shape[1:])} for x in lines), tolerance=0)


def test_top_k_takes_nan_as_the_largest_and_the_zeros_as_equal():
    g = Graph()
    x = g.input("x", [200])
    places = [(g.op("TopK", x, [4], outputs=2, largest=largest)[1], "int64") for largest in (1, 0)]
    line = np.ones(200, np.float32)
    line[[3, 150, 160, 170, 180, 190]] = -np.nan, np.inf, 0.0, -0.0, np.nan, -np.inf
    found = sparsec.compile(g.model(*places), verify=False).run(None, {"x": line})
    assert [array.tolist() for array in found] == [[3, 180, 150, 0], [190, 160, 170, 0]]


def test_a_concatenation_of_many_parts():
    g = Graph()
    x = g.input("x", [3, 40])
    parts = [g.op("Slice", x, [at], [2 * at + 1], [1]) for at in range(12)]
    assert_matches_onnxruntime(g.model(g.op("Concat", *parts, axis=1)), {"x": g.random(3, 40)})


def test_products_with_vectors():
    g = Graph()
    model = g.model(g.op("MatMul", g.input("a", [2, 1, "m", "k"]), g.input("b", [3, "k", "n"])))
    sizes = [(200, 45, 1), (5, 130, 6), (1, 8, 3), (9, 3, 1), (1, 19, 2100), (3, 8, 7), (4, 8, 4), (2, 0, 5)]
    assert_matches_onnxruntime(model, *({"a": g.random(2, 1, m, k), "b": g.random(3, k, n)} for m, k, n in sizes))


def test_maxima_pass_nan_on_and_keep_infinities(g):
    module = sparsec.compile(g.model(g.op("Relu", "x"), *(g.op("ReduceMax", "x", [a]) for a in (1, 2))), verify=False)
    x = np.full((1, 40, 40), -np.inf, np.float32)
    x[0, 3, 17] = np.nan
    rights = np.maximum(x, 0), x.max(1, keepdims=True), x.max(2, keepdims=True)
    for got, right in zip(module.run(None, {"x": x}), rights, strict=True):
        np.testing.assert_array_equal(got, right)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_lookup_refuses_an_index_out_of_range(dtype):
    g = Graph()
    looked_up = g.op("Gather", g.random(50, 24), g.input("ids", ["batch", "tokens"], dtype), name="words")
    good = {"ids": np.array([[0, 49, -1, -50]], dtype)}
    module = assert_matches_onnxruntime(g.model(g.op("Add", looked_up, g.random(24))), good)
    for bad in (50, -51):
        with pytest.raises(sparsec.SparsecError, match=f"index {bad} is out of range in node 'words'.*50 entries"):
            module.run(None, {"ids": np.array([[1, bad]], dtype)})
    assert np.isfinite(module.run(None, good)[0]).all()


def test_gathers_and_scatters():
    g = Graph()
    x, places, tuples = g.input("x", ["n", 5]), g.input("places", ["m", 2], "int64"), g.input("tuples", [2, 2], "int64")
    picked, cells = g.op("GatherElements", x, places, axis=1), g.op("GatherND", x, tuples)
    scattered = g.op("ScatterElements", x, places, picked, axis=1, reduction="add")
    model = g.model(picked, cells, scattered, g.op("ScatterND", x, tuples, g.op("Neg", cells)))
    feed = {"x": g.random(3, 5), "places": np.array([[0, -1], [2, 2], [4, 1]]), "tuples": np.array([[2, 4], [-3, 0]])}
    assert_matches_onnxruntime(model, feed)


def test_an_integer_division_by_zero_is_an_error():
    g = Graph()
    model = g.model((g.op("Div", g.input("a", ["n"], "int64"), g.input("b", ["n"], "int64")), "int64"))
    module = assert_matches_onnxruntime(model, {"a": np.array([7, -7, 5]), "b": np.array([2, 2, -1])})
    with pytest.raises(sparsec.SparsecError, match="divided by zero"):
        module.run(None, {"a": np.array([7]), "b": np.array([0])})


def test_booleans_compare():
    g = Graph()
    first, second = g.input("first", [4], "bool"), g.input("second", [4], "bool")
    feeds = {"first": np.array([0, 0, 1, 1], bool), "second": np.array([0, 1, 0, 1], bool)}
    assert_matches_onnxruntime(g.model((g.op("Equal", first, second), "bool")), feeds)


def test_fixed_powers_print_nothing(capfd):
    g = Graph()
    x = g.input("x", [9])
    assert_matches_onnxruntime(g.model(*(g.op("Pow", x, power) for power in (2.0, 3.0, 5.0))), {"x": g.random(9)})
    assert capfd.readouterr().err == ""


def test_gelu_and_instance_norm_are_one_kernel_each():
    g = Graph()
    x = g.input("x", ["batch", 3, "height", 11])
    gelu = g.op("Mul", g.op("Mul", x, g.op("Add", g.op("Erf", g.op("Div", x, 2**0.5)), 1.0)), 0.5)
    model = g.model(gelu, g.op("InstanceNormalization", x, g.random(3), g.random(3)))
    feed = {"x": g.random(2, 3, 5, 11, scale=3)}
    assert len(assert_matches_onnxruntime(model, feed, tolerance=2e-6).time_kernels(feed)) == 2


def test_a_curve_that_is_nearly_gelu_keeps_its_values():
    g = Graph()
    x = g.input("x", [99])
    y = g.op("Mul", g.op("Mul", x, g.op("Add", g.op("Erf", g.op("Div", x, 1.41)), 1.0)), 0.5)
    assert_matches_onnxruntime(g.model(y), {"x": g.random(99)}, tolerance=2e-6)
