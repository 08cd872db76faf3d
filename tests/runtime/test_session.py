"""A module inside a real onnxruntime session."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import sparsec
from sparsec.tools.timing import onnxruntime_session
from tests.graphs import Graph, onnxruntime_outputs
from tests.modules import VOCABULARY, assert_right, small_feed, small_model, small_module


@pytest.fixture(scope="module")
def session():
    return sparsec.session(small_module())


def described(ports):
    return [(port.name, port.type, port.shape) for port in ports]


def test_it_is_a_session_with_the_module_s_ports_and_answers(session):
    assert type(session) is onnxruntime.InferenceSession
    assert described(session.get_inputs()) == described(small_module().get_inputs())
    assert described(session.get_outputs()) == described(small_module().get_outputs())
    for batch in (1, 0, 70, 3, 900):
        assert_right(session.run(None, small_feed(batch)), small_feed(batch))
    second = [session.get_outputs()[1].name]
    np.testing.assert_array_equal(session.run(second, small_feed()), small_module().run(second, small_feed()))


@pytest.mark.parametrize("offset", [0, 1])
def test_io_binding_writes_the_caller_s_memory_and_no_more(session, offset):
    binding, feed = session.io_binding(), small_feed()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    memory = np.full(70 * 24 + 64, 7, np.float32)
    start = -memory.ctypes.data // 4 % 16 + offset
    first, second = session.get_outputs()
    binding.bind_output(first.name, "cpu", 0, np.float32, (70, 24), memory[start:].ctypes.data)
    binding.bind_output(second.name)
    session.run_with_iobinding(binding)
    assert_right([memory[start : start + 70 * 24].reshape(70, 24), binding.copy_outputs_to_cpu()[1]], feed)
    assert (np.delete(memory, np.s_[start : start + 70 * 24]) == 7).all()


def test_one_buffer_may_be_bound_as_input_and_output():
    g = Graph()
    x = g.input("x", [64, 64])
    session = sparsec.session(sparsec.compile(g.model(g.op("Transpose", x)), verify=False))
    values, binding = g.random(64, 64), session.io_binding()
    both = onnxruntime.OrtValue.ortvalue_from_shape_and_type((64, 64), np.float32)
    both.update_inplace(values)
    binding.bind_ortvalue_input("x", both)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, both)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(both.numpy(), values.T)


def test_kernels_write_a_bound_output_themselves():
    """So the first output is there although a later kernel fails."""
    g = Graph()
    negated = g.op("Neg", g.input("x", ["rows", 40]))
    model = g.model(negated, g.op("Gather", negated, g.op("Cast", g.op("ReduceMax", negated, keepdims=0), to=7)))
    session, memory = sparsec.session(sparsec.compile(model, verify=False)), np.zeros(2048, np.float32)
    start, binding = -memory.ctypes.data // 4 % 1024, session.io_binding()
    binding.bind_cpu_input("x", np.full((3, 40), -9, np.float32))
    binding.bind_output(negated, "cpu", 0, np.float32, (3, 40), memory[start:].ctypes.data)
    binding.bind_output(session.get_outputs()[1].name)
    with pytest.raises(RuntimeError, match="9 is out of range"):
        session.run_with_iobinding(binding)
    assert np.flatnonzero(memory == 9).tolist() == list(range(start, start + 120))


def test_the_module_s_errors_are_onnxruntime_s(session):
    with pytest.raises(InvalidArgument, match=f"{VOCABULARY} is out of range"):
        session.run(None, small_feed(3) | {"ids": np.full(3, VOCABULARY)})
    with pytest.raises(InvalidArgument, match="ids"):
        session.run(None, small_feed(3) | {"ids": np.zeros(4, np.int64)})
    assert_right(session.run(None, small_feed()), small_feed())


def test_threads_may_share_it(session):
    feeds = [small_feed(batch) for batch in range(1, 200, 9)]
    with ThreadPoolExecutor(4) as pool:
        for feed, outputs in zip(feeds, pool.map(lambda feed: session.run(None, feed), feeds), strict=True):
            assert_right(outputs, feed)


def test_it_maps_no_second_copy_and_outlives_its_module_and_folder(folder):
    def mappings():
        return Path("/proc/self/maps").read_text().count(str(folder / "weights.bin"))

    module = sparsec.load(folder)
    session, other = sparsec.session(module), sparsec.session(small_module(1))
    assert mappings() == 1
    scratch = Path(session._model_path).parent
    del module
    gc.collect()
    small_module(1).save(folder)
    session.set_providers(["CPUExecutionProvider"])  # opens the file again
    assert_right(session.run(None, small_feed()), small_feed())
    assert_right(other.run(None, small_feed()), small_feed(), seed=1)
    del session
    gc.collect()
    assert (mappings(), scratch.exists()) == (0, False)


def test_a_folder_and_a_thread_count(folder):
    before = psutil.Process().num_threads()
    session = sparsec.session(folder, threads=1)
    assert_right(session.run(None, small_feed(900)), small_feed(900))
    assert psutil.Process().num_threads() <= before


def test_odd_ports():
    """A scalar, other types, an output that is an input, and a size that depends on the data."""
    g = Graph()
    x, limit = g.input("x", [None], "float16"), g.input("limit", [], "float16")
    above = g.op("Greater", x, limit)
    model = g.model((above, "bool"), (g.op("NonZero", above), "int64"), (x, "float16"))
    session = sparsec.session(sparsec.compile(model, verify=False))
    for count in (9, 2):
        feed = {"x": np.arange(count, dtype=np.float16), "limit": np.array(3, np.float16)}
        for got, wanted in zip(session.run(None, feed), onnxruntime_outputs(model, feed), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


def test_a_module_and_its_session_describe_themselves_as_onnxruntime_does(tmp_path):
    model = onnx.ModelProto(producer_name="maker", domain="org.example", doc_string="é", model_version=3)
    model.MergeFrom(small_model())
    model.graph.doc_string = "two layers"
    onnx.helper.set_model_props(model, {"names": '{0: "cat"}'})
    original = onnxruntime_session(model, 1)
    sparsec.compile(model, verify=False).save(tmp_path / "module")
    module = sparsec.load(tmp_path / "module")
    for ours in (module, sparsec.session(module)):
        for field in vars(module.get_modelmeta()):
            assert getattr(ours.get_modelmeta(), field) == getattr(original.get_modelmeta(), field)
        assert ours.get_providers() == original.get_providers()
        assert ours.get_overridable_initializers() == []


@pytest.mark.parametrize("collect", [iter, dict.fromkeys, np.array, lambda names: dict.fromkeys(names).keys()])
def test_a_module_takes_any_iterable_of_output_names(collect):
    names = [port.name for port in reversed(small_module().get_outputs())]
    assert_right(small_module().run(collect(names), input_feed=small_feed())[::-1], small_feed())


def test_a_standalone_module_s_session_needs_no_compiler(folder, monkeypatch, tmp_path):
    small_module().save(tmp_path / "standalone", standalone=True)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert_right(sparsec.session(tmp_path / "standalone").run(None, small_feed()), small_feed())
    with pytest.raises(sparsec.ToolchainError, match="--standalone"):
        sparsec.session(folder)


def test_a_model_without_inputs():
    g = Graph()
    session = sparsec.session(sparsec.compile(g.model(g.op("Neg", [1.0, 2.0])), verify=False))
    assert session.run(None, {})[0].tolist() == [-1, -2]


def test_sparse_inputs_are_refused():
    g = Graph()
    module = sparsec.compile(g.model(g.linear(g.input("x", ["rows", 16]), 16, 8)), sparse_inputs=["x"], verify=False)
    with pytest.raises(sparsec.OptionError, match="sparse input 'x'"):
        sparsec.session(module)
