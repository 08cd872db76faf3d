import numpy as np
import onnx
import pytest
import scipy.sparse
from onnx import TensorProto, helper, numpy_helper

import sparsec
from sparsec import ir
from sparsec.frontend.onnx.importer import import_model
from sparsec.frontend.onnx.read import read_model
from sparsec.options import Options
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.stored_forms import W, model_of, sparse_tensor, value

node, stored = helper.make_node, numpy_helper.from_array
PRODUCT = node("MatMul", ["x", "w"], ["y"])


def also_an_input():
    model = model_of([PRODUCT], [stored(W, "w")], opset=8)
    model.graph.input.append(value("w", W.shape))
    return model


STORED_FORMS = {
    "plain": lambda: model_of([PRODUCT], [stored(W, "w")]),
    "negative zeros": lambda: model_of([PRODUCT], [stored(np.where(W == 0, np.float32(-0.0), W), "w")]),
    "flat indices": lambda: model_of([PRODUCT], sparse=[sparse_tensor(W)]),
    "coordinates": lambda: model_of([PRODUCT], sparse=[sparse_tensor(W, "coordinates")]),
    "sparse constant": lambda: model_of([node("Constant", [], ["w"], sparse_value=sparse_tensor(W)), PRODUCT]),
    "also an input": also_an_input,
    "cast": lambda: model_of(
        [node("Cast", ["h"], ["w"], to=TensorProto.FLOAT), PRODUCT], [stored(W.astype("f2"), "h")]
    ),
    "mask": lambda: model_of(
        [
            node("Mul", ["mask", "full"], ["t"]),
            node("Transpose", ["t"], ["i"]),
            node("Identity", ["i"], ["w"]),
            PRODUCT,
        ],
        [stored(np.float32(W.T != 0), "mask"), stored(np.where(W == 0, 7, W).T, "full")],
    ),
    "where": lambda: model_of(
        [node("Where", ["mask", "full", "zero"], ["w"]), PRODUCT],
        [stored(W != 0, "mask"), stored(np.where(W == 0, 7, W), "full"), stored(np.float32([0]), "zero")],
    ),
    "gemm": lambda: model_of([node("Gemm", ["x", "w"], ["y"], transB=1, alpha=0.5)], sparse=[sparse_tensor(2 * W.T)]),
    "on the left": lambda: model_of(
        [node("Transpose", ["x"], ["c"]), node("MatMul", ["w", "c"], ["t"]), node("Transpose", ["t"], ["y"])],
        [stored(W.T, "w")],
    ),
    "einsum": lambda: model_of([node("Einsum", ["x", "w"], ["y"], equation="bi,oi->bo")], [stored(W.T, "w")]),
}


@pytest.mark.parametrize("form", STORED_FORMS)
def test_every_stored_form_of_a_weight_is_the_same_layer(form):
    module = sparsec.compile(STORED_FORMS[form](), verify=False)
    assert module.run(None, {"x": [[1, 10]]})[0].tolist() == [[1, 30, 2, 40]]
    assert [layer.sparsity for layer in module.layers] == [0.5]


def test_a_sparse_initializer_too_large_to_expand_compiles():
    size, places = 100_000, np.array([[0, 99_999], [70_000, 3], [99_999, 3]])
    weight = helper.make_sparse_tensor(stored(np.float32([2, 3, 5]), "w"), stored(places), [size, size])
    module = sparsec.compile(model_of([PRODUCT], sparse=[weight], shape=(1, size)), verify=False)
    x = np.arange(1, size + 1, dtype=np.float32)[None]
    right = x @ scipy.sparse.coo_array((np.float32([2, 3, 5]), places.T), shape=(size, size))
    np.testing.assert_array_equal(module.run(None, {"x": x})[0], right)


def test_a_tied_table_is_both_looked_up_and_a_layer():
    g = Graph()
    table = g.constant(g.weight(40, 16))
    y = g.op("MatMul", g.op("Gather", table, g.input("ids", ["n"], "int64")), g.op("Transpose", table))
    module = assert_matches_onnxruntime(g.model(y), {"ids": np.array([0, 39, -1])})
    assert module.layers[0].sparsity > 0.8


def test_a_tensorflow_export_keeps_its_names_and_its_channels_last():
    g = Graph(opset=13)
    image = g.op("Transpose", g.input("serving_default/input:0", ["unk__1", 8, 8, 3]), perm=[0, 3, 1, 2])
    image = g.op("Conv", image, g.random(6, 3, 3, 3), pads=[0, 0, 1, 1], strides=[2, 2], name="model/conv2d/Conv2D")
    image = g.op("Relu", g.op("Add", g.op("Transpose", image, perm=[0, 2, 3, 1]), g.random(6)))
    batch = g.op("Cast", g.op("Slice", g.op("Cast", g.op("Shape", image), to=6), [0], [1]), to=7)
    y = g.linear(g.op("Reshape", image, g.op("Concat", batch, [96], axis=0)), 96, 5, name="model/dense/MatMul")
    module = assert_matches_onnxruntime(g.model(y), {"serving_default/input:0": g.random(2, 8, 8, 3)})
    assert [(port.name, port.shape) for port in module.get_inputs()] == [
        ("serving_default/input:0", ["unk__1", 8, 8, 3])
    ]
    assert [layer.name for layer in module.layers] == ["model/conv2d/Conv2D", "model/dense/MatMul"]


def test_sizes_that_come_from_values():
    g = Graph()
    x, bounds = g.input("x", ["rows", 4]), g.input("bounds", [2], "int64")
    places = g.op("NonZero", g.op("Greater", x, 0.0))
    picked = g.op("GatherND", x, g.op("Transpose", places))
    middle = g.op("Slice", x, *g.op("Split", bounds, num_outputs=2, outputs=2), [0])
    feeds = [
        {"x": g.random(5, 4), "bounds": np.array([1, -1])},
        {"x": -np.ones((2, 4), "f4"), "bounds": np.array([9, 0])},
    ]
    assert_matches_onnxruntime(g.model((places, "int64"), picked, g.linear(middle, 4, 3, 0.0)), *feeds)


def test_one_error_lists_every_unsupported_operator():
    g = Graph()
    x = g.op("Fancy", g.op("Fancy", g.input("x", [2, 2]), name="one", domain="acme"), name="two", domain="acme")
    with pytest.raises(sparsec.SparsecError) as raised:
        sparsec.compile(g.model(g.op("Relu", g.op("ImageDecoder", x, name="image"), name="other", domain="acme")))
    assert str(raised.value).splitlines()[1:4] == [
        "  Fancy (domain acme) in nodes 'one', 'two'",
        "  ImageDecoder (domain ai.onnx) in node 'image'",
        "  Relu (domain acme) in node 'other'",
    ]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [({"imput": (1, 4)}, "Did you mean 'input'"), ({"input": (1, 5)}, r"the file says \[rows, 4\]")],
)
def test_input_shapes_that_cannot_apply(shapes, message):
    g = Graph()
    with pytest.raises(sparsec.SparsecError, match=message):
        sparsec.compile(g.model(g.op("Relu", g.input("input", ["rows", 4]))), input_shapes=shapes)


def test_a_node_that_does_not_fit_is_named():
    g = Graph()
    with pytest.raises(sparsec.SparsecError, match=r"'misfit' \(MatMul\) needs 5 input features"):
        sparsec.compile(g.model(g.linear(g.input("x", [1, 4]), 5, 3, name="misfit")))


def test_a_damaged_graph_compiles_or_is_refused_for_a_reason():
    """Changes one attribute, input or constant of a valid model at a time."""
    g = Graph()
    x = g.op("Conv", g.input("x", ["n", 2, 6, 6]), g.random(4, 2, 3, 3), strides=[1, 1], pads=[1] * 4, group=1)
    x = g.op("Resize", g.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), "", "", [4, 4], axes=[2, 3])
    x = g.op("Transpose", g.op("Reshape", g.op("Pad", x, [0, 0, 1, 0, 0, 0, 0, 0]), [0, 4, -1]), perm=[2, 0, 1])
    x = g.op("GRU", x, g.random(1, 9, 4), g.random(1, 9, 3), hidden_size=3, layout=0)
    x = g.op("Gather", g.op("Slice", g.op("Squeeze", x, [1]), [1], [9], [0], [2]), [0, 2], axis=2)
    valid = g.model(g.op("Softmax", g.op("ReduceMean", g.op("Concat", x, x, axis=1), [0], keepdims=0), axis=-1))
    import_model(read_model(valid), Options())
    rng, refusals = np.random.default_rng(0), 0
    for _ in range(80):
        model = onnx.ModelProto.FromString(valid.SerializeToString())
        damage(model.graph, rng)
        try:
            import_model(read_model(model), Options())
        except sparsec.SparsecError:
            refusals += 1
    assert 25 < refusals < 80


def damage(graph, rng):
    def pick(options):
        return options[rng.integers(len(options))]

    number, target, kind = pick([-(2**62), -7, -1, 0, 1, 3, 2**31, 2**62]), pick(graph.node), rng.integers(3)
    if kind == 0 and target.attribute:
        attribute = pick(target.attribute)
        if attribute.ints:
            attribute.ints[rng.integers(len(attribute.ints))] = number
        else:
            attribute.i = number
    elif kind == 1:
        target.input[rng.integers(len(target.input))] = pick(["x", *(tensor.name for tensor in graph.initializer)])
    else:
        tensor = pick([tensor for tensor in graph.initializer if tensor.data_type == TensorProto.INT64])
        array = numpy_helper.to_array(tensor).copy()
        array[rng.integers(array.size)] = number
        tensor.CopyFrom(stored(array, tensor.name))


def test_sizes_stay_short_through_a_deep_stack_of_strided_convolutions():
    """As in a speech model, where each stage also reshapes and trims by its own computed length."""
    g = Graph()
    x = g.input("x", ["batch", 2, "samples"])
    for _ in range(8):
        x = g.op("Conv", x, g.random(2, 2, 3), strides=[2])
        x = g.op("Slice", g.op("Reshape", g.op("Reshape", x, [0, 1, -1]), g.op("Shape", x)), [0], [-1], [2])
    imported = import_model(read_model(g.model(x)), Options())
    assert max(len(str(condition)) for condition, _ in ir.requirements_of(imported["main"])) < 500
    assert_matches_onnxruntime(g.model(x), {"x": g.random(1, 2, 1700)})


def test_a_first_row_broadcasts_over_rows_that_values_chose():
    g = Graph()
    x = g.input("x", ["rows", 2])
    chosen = g.op("Compress", x, g.op("Greater", g.op("Gather", x, 0, axis=1), 0.0), axis=0)
    model = g.model(g.op("Add", chosen, g.op("Slice", x, [0], [1], [0])))
    assert_matches_onnxruntime(model, *({"x": np.float32([[sign, 2], [3 * sign, 4]])} for sign in (1, -1)))


def test_an_error_in_an_operators_definition_names_the_operator():
    g = Graph()
    with pytest.raises(sparsec.SparsecError, match=r"^Node 'window' \(HannWindow\), whose definition holds a Range, "):
        sparsec.compile(g.model(g.op("HannWindow", 2**37, name="window")))
