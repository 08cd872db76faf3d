"""A broken file gets an error that names its cause, and never another kind of exception."""

import contextlib
import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from sparsec.errors import ModelError, OptionError, UnsupportedError
from sparsec.frontend.onnx.read import read_model
from tests.stored_forms import W, model_of, sparse_tensor, value

PRODUCT = helper.make_node("MatMul", ["x", "w"], ["y"], name="fc")
WHOLE = model_of([PRODUCT], [numpy_helper.from_array(np.ones((2, 600), np.float32), "w")]).SerializeToString()


def checkpoint():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (WHOLE[:3000], "truncated"),
        (WHOLE[:2], "no graph"),
        (WHOLE[:-6], "no opset"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "git lfs pull"),
        (checkpoint(), "PyTorch checkpoint"),
        (pickle.dumps({"weight": [1.0]}, 2), "PyTorch checkpoint"),
        (b"\x10\0\0\0\0\0\0\0" + b'{"a": {}}', "safetensors"),
        (b"<!DOCTYPE html><html>", "web page"),
        (bytes(5000), "not an ONNX model"),
    ],
    ids=lambda argument: argument if isinstance(argument, str) else "",
)
def test_files_that_are_no_model(tmp_path, data, cause):
    (tmp_path / "mine.onnx").write_bytes(data)
    with pytest.raises(ModelError, match=f"mine.onnx: .*{cause}"):
        read_model(tmp_path / "mine.onnx")


def test_things_that_are_no_file(tmp_path):
    (tmp_path / "inner.onnx").touch()
    for path, cause in ((tmp_path, "folder.*inner.onnx"), (tmp_path / "gone", "no such"), ("/dev/null", "regular")):
        with pytest.raises(ModelError, match=cause):
            read_model(path)
    with pytest.raises(OptionError, match="not dict"):
        read_model({})


@pytest.mark.parametrize(
    ("edges", "cause"),
    [
        ([("b", "a"), ("a", "b"), ("a", "y")], "cycle: the Relu node 'a', which needs the Relu node 'b'"),
        ([("y", "y")], "cycle"),
        ([("ghost", "y")], "reads 'ghost'"),
        ([("x", "a")], "computes its output 'y'"),
        ([("x", "y"), ("x", "y")], "'y' is defined twice"),
    ],
)
def test_broken_graphs(edges, cause):
    with pytest.raises(ModelError, match=cause):
        read_model(model_of([helper.make_node("Relu", [start], [end]) for start, end in edges]))


def test_a_node_that_breaks_its_schema():
    with pytest.raises(ModelError, match="MatMul node 'fc' is invalid"):
        read_model(model_of([helper.make_node("MatMul", ["x"], ["y"], name="fc")]))


def test_what_is_valid_but_unsupported():
    with pytest.raises(UnsupportedError, match="opset 999"):
        read_model(model_of([helper.make_node("Relu", ["x"], ["y"])], opset=999))
    model = model_of([helper.make_node("Relu", ["x"], ["y"])])
    model.graph.input.append(helper.make_tensor_sequence_value_info("list", TensorProto.FLOAT, None))
    with pytest.raises(UnsupportedError, match="'list' is of sequence type"):
        read_model(model)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dims": [2, 4], "raw_data": bytes(28)}, "has 28 bytes"),
        ({"dims": [2, 4], "float_data": [1.0]}, "does not fit"),
        ({"dims": [1 << 18, 1 << 18]}, "does not fit"),
        ({"dims": [1 << 30, 1 << 30]}, "limit"),
        ({"dims": [-2, -4], "raw_data": bytes(32)}, "negative"),
        ({"dims": [1] * 40, "raw_data": bytes(4)}, "40 dimensions"),
        ({"dims": [1], "data_type": 200}, "element type 200"),
    ],
)
def test_broken_tensors(fields, cause):
    with pytest.raises(ModelError, match=f"'w'.*{cause}"):
        read_model(model_of([PRODUCT], [TensorProto(**{"name": "w", "data_type": TensorProto.FLOAT} | fields)]))


@pytest.mark.parametrize(
    ("indices", "cause"),
    [
        ([0, 2, 5, 8], "index 8, out of range"),
        ([-1, 2, 5, 7], "index -1, out of range"),
        ([[0, 0], [0, 4], [1, 1], [1, 3]], r"index \[0 4\], out of range"),
        ([0, 2, 5], "has 4 values"),
        ([0, 5, 2, 5], "two values for the same index"),
    ],
)
def test_broken_sparse_indices(indices, cause):
    tensor = sparse_tensor(W)
    tensor.indices.CopyFrom(numpy_helper.from_array(np.int64(indices)))
    with pytest.raises(ModelError, match=f"'w'.*{cause}"):
        read_model(model_of([PRODUCT], sparse=[tensor]))


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "absent.bin"}, "'absent.bin'.*is missing"),
        ({"location": "w.bin", "offset": "4"}, "'w.bin' is too short"),
        ({"location": "w.bin", "offset": "-4"}, "offset '-4'"),
        ({"location": "w.bin", "length": "16"}, "has 16 bytes"),
        ({"location": "../other.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "{root}/other.bin"}, "outside the model's folder"),
        ({"location": "loop.bin"}, "loop.bin"),
        ({}, "names no file"),
    ],
)
def test_broken_external_data(tmp_path, entries, cause):
    (folder := tmp_path / "model").mkdir()
    for file in (folder / "w.bin", tmp_path / "other.bin"):
        file.write_bytes(W.tobytes())
    (folder / "link.bin").symlink_to(tmp_path / "other.bin")
    (folder / "loop.bin").symlink_to("loop.bin")
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=W.shape, data_location=TensorProto.EXTERNAL)
    for key, text in entries.items():
        tensor.external_data.add(key=key, value=text.format(root=tmp_path))
    (folder / "m.onnx").write_bytes(data := model_of([PRODUCT], [tensor]).SerializeToString())
    with pytest.raises(ModelError, match=cause):
        read_model(folder / "m.onnx")
    with pytest.raises(ModelError, match=r"pass the model's path|offset|no file"):
        read_model(data)


def calling(levels, calls_each, last="Relu"):
    """Function n calls function n + 1 several times."""
    model = model_of([helper.make_node("F0", ["x"], ["y"], domain="mine")])
    for level in range(levels):
        callee = f"F{level + 1}" if level + 1 < levels else last
        domain = "" if callee == "Relu" else "mine"
        nodes = [helper.make_node(callee, [f"v{n}"], [f"v{n + 1}"], domain=domain) for n in range(calls_each)]
        model.functions.append(helper.make_function("mine", f"F{level}", ["v0"], [f"v{calls_each}"], nodes, []))
    return model


def test_limits_on_functions():
    assert len(read_model(calling(3, 4)).nodes) == 64
    for model, cause in ((calling(20, 10), "limit is 1,000,000"), (calling(40, 1), "nested")):
        with pytest.raises(ModelError, match=cause):
            read_model(model)
    with pytest.raises(ModelError, match="calls itself"):
        read_model(calling(2, 1, last="F0"))


def test_limit_on_nested_graphs():
    model = model_of([])
    graph = model.graph
    for _ in range(200):
        graph = graph.node.add(op_type="If", input=["x"], output=["y"]).attribute.add(name="then_branch").g
        graph.output.append(value("y"))
    with pytest.raises(ModelError, match="nested more than 30"):
        read_model(model)


def rich_model():
    branch = helper.make_graph([helper.make_node("Constant", [], ["k"], value_floats=[1.0])], "b", [], [value("k")])
    model = calling(2, 2)
    model.graph.node.extend(
        [
            helper.make_node("If", ["c"], ["z"], then_branch=branch, else_branch=branch),
            helper.make_node("Constant", [], ["s"], sparse_value=sparse_tensor(W, "coordinates")),
            helper.make_node("ConstantOfShape", ["c"], ["o"], value=numpy_helper.from_array(np.int64([1]))),
        ]
    )
    model.graph.sparse_initializer.append(sparse_tensor(W))
    model.graph.initializer.append(helper.make_tensor("c", TensorProto.BOOL, [], [True]))
    model.graph.initializer.append(numpy_helper.from_array(np.zeros(1030, np.float32), "large"))
    return model.SerializeToString()


RICH = rich_model()
STRUCTURE = [at for at in range(len(RICH)) if any(RICH[max(at - 2, 0) : at + 3])]


@settings(max_examples=1500, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(STRUCTURE), st.integers(0, 255)), min_size=1, max_size=3))
def test_damaged_bytes_are_refused_or_read_as_protobuf_reads_them(edits):
    data = bytearray(RICH)
    for at, byte in edits:
        data[at] = byte
    with contextlib.suppress(ModelError, UnsupportedError):
        source = read_model(data)
        parsed = read_model(onnx.ModelProto.FromString(bytes(data)))
        assert source.nodes == parsed.nodes
        assert {k: v.shape for k, v in source.constants.items()} == {k: v.shape for k, v in parsed.constants.items()}


def test_every_truncation_is_refused():
    for length in range(0, len(WHOLE), 7):
        with pytest.raises(ModelError):
            read_model(WHOLE[:length])
