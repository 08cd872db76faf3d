"""A module inside a real onnxruntime session."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import sparsec
from tests.graphs import Graph, onnxruntime_outputs
from tests.modules import VOCABULARY, assert_right, small_feed, small_module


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


def test_a_model_without_inputs():
    g = Graph()
    session = sparsec.session(sparsec.compile(g.model(g.op("Neg", [1.0, 2.0])), verify=False))
    assert session.run(None, {})[0].tolist() == [-1, -2]


def test_sparse_inputs_are_refused():
    g = Graph()
    module = sparsec.compile(g.model(g.linear(g.input("x", ["rows", 16]), 16, 8)), sparse_inputs=["x"], verify=False)
    with pytest.raises(sparsec.OptionError, match="sparse input 'x'"):
        sparsec.session(module)
