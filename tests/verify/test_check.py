"""Verification passes right answers, fails wrong ones at their first layer, and never skips silently.

A session of onnxruntime stands in for the module, so that a test can make it wrong in a chosen place.
"""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import sparsec
from sparsec.errors import InputError, SparsecWarning, VerificationError
from sparsec.frontend.onnx.read import read_model
from sparsec.verify import verify
from tests.graphs import Graph

pytestmark = pytest.mark.filterwarnings("error")


class Stub:
    def __init__(self, model, change=lambda array: array):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        self.get_inputs, self.get_outputs = self.session.get_inputs, self.session.get_outputs
        self.change = change

    def run(self, names, feeds):
        return [self.change(array) for array in self.session.run(names, feeds)]


def network(broken=None):
    g = Graph()
    x = g.input("x", ["batch", "tokens", 16])
    for name in ("first", "second", "third"):
        x = g.linear(x, 16, 16, 0.5, name=name)
        x = g.op("LeakyRelu", x, name=f"{name}.act", alpha=0.2 if broken == f"{name}.act" else 0.1)
    model = g.model(x)
    if broken == "second":
        tensor = model.graph.initializer[2]
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(1.02), tensor.name))
    return model


def rebuilding(broken):
    def rebuild(source):
        model = network(broken)
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=port.name) for port in source.outputs)
        return Stub(model)

    return rebuild


def single(operator, *others, dtype="float32", shape=("n", 500), **attributes):
    g = Graph()
    return g.model((g.op(operator, g.input("x", shape), *others, **attributes), dtype))


def test_a_right_module_passes_at_two_sizes():
    report = verify(read_model(network()), Stub(network()))
    assert report.skipped is None
    assert [shapes["x"] for shapes in report.shapes] == [(2, 37, 16), (1, 7, 16)]
    assert report.outputs[0].error < report.outputs[0].tolerance


@pytest.mark.parametrize(
    ("broken", "sentence"),
    [
        ("second", r"first layer that differs is 'second' \(MatMul\)\.$"),
        ("first.act", "first layer that differs is 'first' .* LeakyRelu node 'first.act' is wrong"),
    ],
)
@pytest.mark.parametrize("external", [False, True])
def test_a_mismatch_names_the_first_layer(tmp_path, broken, sentence, external):
    onnx.save(network(), tmp_path / "m.onnx", save_as_external_data=external, size_threshold=0)
    with pytest.raises(VerificationError, match=sentence):
        verify(read_model(tmp_path / "m.onnx"), Stub(network(broken)), rebuild=rebuilding(broken))


@pytest.mark.parametrize(
    "change",
    [
        lambda y: np.where(y == y.max(), np.nan, y),
        lambda y: np.where(y == y.max(), np.inf, y),
        lambda y: np.where(y == y.min(), y + 0.01, y),
        lambda y: y.astype(np.float64),
        lambda y: y[None],
        lambda y: y if len(y) > 1 else y * 0,
    ],
)
def test_wrong_answers_fail(change):
    with pytest.raises(VerificationError, match="last layer before it is 'third'"):
        verify(read_model(network()), Stub(network(), change))


def test_masked_values_do_not_widen_the_tolerance():
    model = single("Add", np.float32([-3e38, 0] * 250))
    with pytest.raises(VerificationError):
        verify(read_model(model), Stub(model, lambda y: y + np.float32(0.01)))


def test_nan_from_ordinary_values_is_avoided():
    report = verify(read_model(single("Log")), Stub(single("Log")))
    assert report.outputs[0].compared in (500, 1000)


def test_an_ill_conditioned_model_may_differ_by_its_own_noise():
    model = single("Sub", 1449.0)
    feeds = {"x": np.random.default_rng(0).normal(1449, 0.01, (1, 500))}
    stub = Stub(model)
    stub.run = lambda names, feeds: [(feeds["x"] - 1449).astype(np.float32)]
    assert verify(read_model(model), stub, feeds).outputs[0].error > 1e-5


def test_sizes_that_the_model_refuses_are_passed_over():
    g = Graph()
    x = g.input("x", ["batch", "tokens"])
    model = g.model(g.op("Add", x, g.op("Slice", g.random(16), [0], g.op("Shape", x, start=1))))
    assert [shapes["x"] for shapes in verify(read_model(model), Stub(model)).shapes] == [(2, 12), (1, 7)]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (single("Mystery", domain="mine"), "cannot load"),
        (single("Reshape", [1009, 3]), "no generated input suits it"),
        (single("Mul", float("nan")), "all NaN"),
    ],
)
def test_verification_that_cannot_run_says_so(model, reason):
    stub = Stub(single("Relu"), lambda y: y * np.float32("nan"))
    with pytest.warns(SparsecWarning, match=f"was not verified: .*{reason}"):
        assert reason in verify(read_model(model), stub).skipped


def test_a_newer_ir_version_than_onnxruntime_knows():
    model = network()
    model.ir_version = 99
    assert verify(read_model(model), Stub(network())).skipped is None


def test_a_module_that_refuses_valid_inputs_fails():
    def refuse(_):
        raise InputError("no")

    with pytest.raises(VerificationError, match="refuses inputs that onnxruntime accepts"):
        verify(read_model(network()), Stub(network(), refuse))


def test_another_model_fails():
    model = single("Relu")
    model.graph.output.append(helper.make_tensor_value_info("x", 1, None))
    with pytest.raises(VerificationError, match="another model"):
        verify(read_model(model), Stub(single("Relu")))


def test_narrowed_weights_are_reported_and_still_bounded():
    source = read_model(network())
    with pytest.warns(SparsecWarning, match="weights='fp16' changes the outputs by up to 0.005"):
        verify(source, Stub(network(), lambda y: y * np.float32(1.005)), weights="fp16")
    with pytest.raises(VerificationError):
        verify(source, Stub(network(), lambda y: y * np.float32(1.1)), weights="fp16")


def test_quantised_outputs_may_be_one_step_off():
    model = single("QuantizeLinear", 1.0, np.int8(0), dtype="int8")
    assert verify(read_model(model), Stub(model, lambda y: y + np.int8(1))).outputs[0].error == 1
    with pytest.raises(VerificationError):
        verify(read_model(model), Stub(model, lambda y: y + np.int8(2)))


def test_other_integers_are_exact_unless_they_are_close_choices():
    def flip(y):
        y.flat[0] += 1
        return y

    cast = single("Cast", to=7, dtype="int64")
    with pytest.raises(VerificationError):
        verify(read_model(cast), Stub(cast, flip))
    choice = single("ArgMax", dtype="int64", shape=(4, 500))
    with pytest.warns(SparsecWarning, match="1 of 500 values differ"):
        verify(read_model(choice), Stub(choice, flip))


def test_rounding_inside_the_model_is_noise_but_a_small_fault_is_not():
    """A bias of 1449 leaves LayerNorm's input three digits, however exact the model's own input is."""

    def model(gain):
        g = Graph()
        x = g.op("MatMul", g.input("x", [7, 96]), g.weight(96, 64) / 2)
        y = g.op("LayerNormalization", g.op("Add", x, np.full(64, 1449, np.float32)), np.full(64, gain, np.float32))
        return g.model(y)

    module = sparsec.compile(model(1.0))
    with pytest.raises(VerificationError):
        verify(read_model(model(1.01)), module)


def test_a_module_that_refuses_only_some_valid_inputs_is_reported():
    def refuse_single(array):
        if len(array) == 1:
            raise InputError("needs a larger batch")
        return array

    with pytest.warns(SparsecWarning, match="refuses inputs that onnxruntime accepts.*needs a larger batch"):
        verify(read_model(network()), Stub(network(), refuse_single))
