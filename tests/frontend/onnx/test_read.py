"""Every valid way to store a model reads as the same nodes and constants."""

import os
import resource
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from sparsec.frontend.onnx.read import read_model
from sparsec.frontend.onnx.source import Port
from tests.graphs import Graph
from tests.stored_forms import W, model_of, sparse_tensor, value


def two_layers(features=64):
    g = Graph()
    return g.model(g.linear(g.linear(g.input("x", ["batch", features]), features, features), features, features))


def assert_holds_weights_of(source, model):
    assert len(source.constants) == len(model.graph.initializer)
    for tensor in model.graph.initializer:
        np.testing.assert_array_equal(source.constants[tensor.name], numpy_helper.to_array(tensor), strict=True)


@pytest.mark.parametrize("features", [4, 64, 600])
@pytest.mark.parametrize("form", ["path", "text", "bytes", "proto"])
def test_reads_a_path_bytes_or_a_proto(tmp_path, form, features):
    model = two_layers(features)
    data = model.SerializeToString()
    (path := tmp_path / "a model é.onnx").write_bytes(data)
    source = read_model({"path": path, "text": str(path), "bytes": data, "proto": model}[form])
    assert_holds_weights_of(source, model)
    assert [node.op_type for node in source.nodes] == ["MatMul", "Add", "MatMul", "Add"]
    assert source.inputs == (Port("x", "float32", ("batch", features)),)
    assert model.SerializeToString() == data


@pytest.mark.parametrize("raw", [True, False])
def test_weights_are_not_copied(tmp_path, raw):
    weight = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)
    tensor = helper.make_tensor("w", TensorProto.FLOAT, weight.shape, weight, raw=raw)
    onnx.save(model_of([helper.make_node("MatMul", ["x", "w"], ["y"])], [tensor]), tmp_path / "m.onnx")
    tracemalloc.start()
    source = read_model(tmp_path / "m.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight.nbytes / 10
    source.release()
    np.testing.assert_array_equal(source.constants["w"], weight)


@pytest.mark.parametrize("element", ["FLOAT16", "BFLOAT16", "INT4", "UINT4", "INT8", "BOOL", "DOUBLE", "INT64"])
@pytest.mark.parametrize("count", [0, 3, 9001])
def test_element_types(element, count):
    array = (np.arange(count) % 5).astype(helper.tensor_dtype_to_np_dtype(getattr(TensorProto, element)))
    model = model_of([helper.make_node("Identity", ["w"], ["y"])], [numpy_helper.from_array(array, "w")])
    np.testing.assert_array_equal(read_model(model.SerializeToString()).constants["w"], array, strict=True)


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_from_another_directory(tmp_path, monkeypatch, one_file):
    (tmp_path / "in").mkdir()
    options = {"all_tensors_to_one_file": one_file, "location": "w.bin", "size_threshold": 0}
    onnx.save(two_layers(), tmp_path / "in/m.onnx", save_as_external_data=True, **options)
    monkeypatch.chdir(tmp_path)
    source = read_model("in/m.onnx")
    assert_holds_weights_of(source, two_layers())
    assert source.original.is_absolute()
    assert source.file_bytes == sum(file.stat().st_size for file in (tmp_path / "in").iterdir())


def test_external_data_linked_as_in_a_hugging_face_cache(tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    onnx.save(two_layers(), tmp_path / "blobs/m.onnx", save_as_external_data=True, location="m.data")
    for name, blob in (("m.onnx", "1f"), ("m.data", "2e")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    assert_holds_weights_of(read_model(tmp_path / "snapshot/m.onnx"), two_layers())


def test_external_data_past_two_gigabytes(tmp_path):
    rows = 600_000
    with (tmp_path / "w.bin").open("wb") as file:
        file.seek(rows * 4096 - 4)  # a hole, which takes no room on disk
        file.write(np.float32(7).tobytes())
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[rows, 1024], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="w.bin")
    model = model_of([helper.make_node("MatMul", ["x", "w"], ["y"])], [tensor])
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert read_model(tmp_path / "m.onnx").constants["w"][-1, -1] == 7
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100_000


def test_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, two_layers(4).SerializeToString())
    os.close(writer)
    source = read_model(f"/dev/fd/{reader}")
    os.close(reader)
    assert source.original == two_layers(4).SerializeToString()


@pytest.mark.parametrize("indices", ["flat", "coordinates"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_sparse_initializers(indices, dtype):
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    weight = read_model(model_of([node], sparse=[sparse_tensor(W.astype(dtype), indices)])).constants["w"]
    dense = weight if isinstance(weight, np.ndarray) else weight.toarray()
    np.testing.assert_array_equal(dense, W.astype(dtype), strict=True)


def test_a_sparse_initializer_is_not_expanded():
    tensor = sparse_tensor(W, "coordinates")
    tensor.dims[:] = [500_000, 500_000]
    weight = read_model(model_of([helper.make_node("MatMul", ["x", "w"], ["y"])], sparse=[tensor])).constants["w"]
    assert (weight.shape, weight.nnz) == ((500_000, 500_000), 4)


@pytest.mark.parametrize(
    ("attribute", "given", "right"),
    [
        ("value_float", 1.5, np.float32(1.5)),
        ("value_floats", [1.0, 2.0], np.float32([1, 2])),
        ("value_int", 2**40, np.int64(2**40)),
        ("value_ints", [3, -1], np.int64([3, -1])),
        ("value", numpy_helper.from_array(W), W),
    ],
)
def test_constant_nodes_become_constants(attribute, given, right):
    source = read_model(model_of([helper.make_node("Constant", [], ["y"], **{attribute: given})]))
    assert source.nodes == ()
    np.testing.assert_array_equal(source.constants["y"], right, strict=True)


def test_nodes_are_sorted_and_otherwise_keep_their_order():
    edges = [("b", "y"), ("x", "c"), ("a", "b"), ("x", "a"), ("x", "d")]
    source = read_model(model_of([helper.make_node("Relu", [start], [end]) for start, end in edges]))
    assert [node.output[0] for node in source.nodes] == ["c", "a", "b", "y", "d"]


def test_branches_share_no_names_and_wait_for_what_they_read():
    def branch(factor):
        nodes = [helper.make_node("Relu", ["t"], ["r"]), helper.make_node("Mul", ["late", "k"], ["t"])]
        return helper.make_graph(nodes, "branch", [], [value("r")], [numpy_helper.from_array(np.float32(factor), "k")])

    nodes = [
        helper.make_node("If", ["c"], ["y"], then_branch=branch(2), else_branch=branch(3)),
        helper.make_node("Neg", ["x"], ["late"]),
    ]
    source = read_model(model_of(nodes, [numpy_helper.from_array(np.array(True), "c")]))
    assert [node.op_type for node in source.nodes] == ["Neg", "If"]
    branches = {attribute.name: attribute.g for attribute in source.nodes[1].attribute}
    for name, factor in (("then_branch", 2), ("else_branch", 3)):
        product, relu = branches[name].node
        assert source.constants[product.input[1]] == factor
        assert (relu.input, relu.output[0]) == (product.output, branches[name].output[0].name)
    assert branches["then_branch"].output[0].name != branches["else_branch"].output[0].name


def test_local_functions_are_inlined_with_their_attributes():
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("mine", 1)]
    leaky = helper.make_node("LeakyRelu", ["a"], ["b"], name="act")
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    default = [helper.make_attribute("slope", 0.5)]
    inner = helper.make_function("mine", "Inner", ["a"], ["b"], [leaky], opsets, attribute_protos=default)
    calls = [
        helper.make_node("Inner", ["p"], ["t"], name="one", domain="mine", slope=0.25),
        helper.make_node("Inner", ["t"], ["q"], name="two", domain="mine"),
    ]
    outer = helper.make_function("mine", "Outer", ["p"], ["q", "p"], calls, opsets)
    model = model_of([helper.make_node("Outer", ["x"], ["y", "same"], name="block", domain="mine")])
    model.functions.extend([outer, inner])
    nodes = {node.name or node.op_type: node for node in read_model(model).nodes}
    first, second = nodes["block/one/act"], nodes["block/two/act"]
    assert (first.attribute[0].f, second.attribute[0].f) == (0.25, 0.5)
    assert (first.input, second.input, second.output) == (["x"], first.output, ["y"])
    assert (nodes["Identity"].input, nodes["Identity"].output) == (["x"], ["same"])


def test_ports():
    model = model_of([helper.make_node("MatMul", ["x", "w"], ["y"])], [numpy_helper.from_array(W, "w")])
    del model.graph.input[:]
    model.graph.input.extend([value("x", [-1, "?", None, "n", 2]), value("w", [2, 4])])
    assert read_model(model).inputs == (Port("x", "float32", (None, None, None, "n", 2)),)
