"""`run` and its tensors."""

import copy
import gc
import pickle

import numpy as np
import onnxruntime
import pytest

import sparsec
from sparsec.runtime.tensors import address
from tests.graphs import Graph
from tests.modules import FEATURES, VOCABULARY, assert_right, run_python, small_feed, small_model, small_module


class OnlyDlpack:
    """A tensor of a library that numpy knows nothing about."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_ports_are_those_of_onnxruntime(folder):
    session, module = onnxruntime.InferenceSession(small_model().SerializeToString()), sparsec.load(folder)
    for ours, theirs in [(module.get_inputs(), session.get_inputs()), (module.get_outputs(), session.get_outputs())]:
        assert [(p.name, p.shape, p.type) for p in ours] == [(p.name, p.shape, p.type) for p in theirs]
    module.get_inputs()[0].shape.clear()
    assert module.get_inputs()[0].shape == ["batch", FEATURES]
    assert module.layers == small_module().layers


def test_outputs_come_by_name_in_the_order_asked():
    module, feed = small_module(), small_feed()
    first, second = (port.name for port in module.get_outputs())
    assert_right(module.run([second, first], feed)[::-1], feed)
    assert len(module.run([second], feed)) == 1


def test_an_empty_batch_gives_an_empty_result():
    assert [output.shape for output in small_module().run(None, small_feed(0))] == [(0, 24), (0, FEATURES)]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"idz": [1]}, "no input 'idz'; did you mean 'ids'"),
        ({"x": np.ones((3, FEATURES), np.int32)}, "'x' has type int32"),
        ({"ids": np.ones(3, np.float32)}, "'ids' has type float32"),
        ({"ids": [0.5, 1, 2]}, "'ids' holds 0.5"),
        ({"ids": np.full(3, 2**63, np.uint64)}, "does not fit"),
        ({"x": "text"}, "'x' has type"),
        ({"x": None}, "'x' has type"),
        ({"x": [[1.0], [1.0, 2.0]]}, "'x' cannot be read"),
        ({"x": np.ones(FEATURES, np.float32)}, r"'x' has shape \[48\], but the model takes \[batch, 48\]"),
        ({"x": np.ones((3, 47), np.float32)}, "'x' has size 47 on axis 1"),
        ({"ids": [1, 2]}, "'ids' has size 2 .* needs 3"),
        ({"ids": [0, 1, VOCABULARY]}, str(VOCABULARY)),
        ({"ids": [0, 1, -(2**62)]}, str(-(2**62))),
    ],
)
def test_a_bad_input_is_named_and_harms_nothing(change, words):
    with pytest.raises(sparsec.InputError, match=words):
        small_module().run(None, small_feed(3) | change)
    assert_right(small_module().run(None, small_feed(3)), small_feed(3))


@pytest.mark.parametrize(
    ("names", "feed", "words"),
    [
        (None, {"x": 0}, "missing input 'ids'"),
        (None, [1, 2], "must be a dict"),
        (None, np.ones(3), "must be a dict"),
        (["nope"], small_feed(), "no output 'nope'"),
        ("t3_0", small_feed(), "list of output names"),
        (small_feed(), None, "list of output names"),
        (3, small_feed(), "list of output names"),
    ],
)
def test_a_bad_call_is_explained(names, feed, words):
    with pytest.raises(sparsec.InputError, match=words):
        small_module().run(names, feed)


def test_run_with_only_the_inputs_says_what_it_takes():
    with pytest.raises(sparsec.InputError, match="list of output names"):
        small_module().run(small_feed())


def at_offset(array, offset):
    memory = np.empty(array.nbytes + 128, np.uint8)
    moved = memory[-memory.ctypes.data % 64 + offset :][: array.nbytes].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        OnlyDlpack,
        lambda array: array[::-1].copy()[::-1],
        lambda array: array.astype(array.dtype.newbyteorder()),
        lambda array: array.astype(np.float64 if array.dtype.kind == "f" else np.int32),
        lambda array: np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape),
        lambda array: at_offset(array, 8),
        lambda array: at_offset(array, 1),
    ],
)
def test_inputs_may_lie_anyhow(disguise):
    feed = small_feed()
    assert_right(small_module().run(None, {name: disguise(array) for name, array in feed.items()}), feed)


def test_addresses_are_those_that_numpy_reports():
    """They are read from the array's C structure, which a later numpy or Python could lay out otherwise."""
    whole = np.arange(12, dtype=np.float32)
    for array in (whole, whole[5:], whole[3:3], whole[:1].reshape(()), np.frombuffer(whole.tobytes(), np.int8)):
        assert address(array) == array.ctypes.data


def test_dlpack_makes_no_copy():
    module, feed = small_module(), small_feed()
    seen = sparsec.runtime.tensors.as_input(module.get_inputs()[0], OnlyDlpack(feed["x"]))
    assert seen.ctypes.data == feed["x"].ctypes.data
    for output in module.run(None, feed):
        assert np.from_dlpack(output).ctypes.data == output.ctypes.data
        assert output.ctypes.data % 64 == 0


def test_an_input_that_ends_at_an_unreadable_page_is_not_read_past(folder):
    script = """
        import ctypes, mmap, sys, numpy, sparsec
        def fenced(array):
            memory = numpy.frombuffer(mmap.mmap(-1, 9 * mmap.PAGESIZE), numpy.uint8)
            fence = ctypes.c_void_p(memory[-mmap.PAGESIZE:].ctypes.data)
            assert ctypes.CDLL(None).mprotect(fence, mmap.PAGESIZE, 0) == 0
            return memory[:-mmap.PAGESIZE][-array.nbytes:].view(array.dtype).reshape(array.shape)
        module = sparsec.load(sys.argv[1])
        for batch in (1, 3, 67):
            feed = {"x": fenced(numpy.zeros((batch, 48), "f")), "ids": fenced(numpy.zeros(batch, int))}
            print(len(module.run(None, feed)[0]))
    """
    assert run_python(script, folder).split() == ["1", "3", "67"]


def test_outputs_belong_to_the_caller(folder):
    module, feed = sparsec.load(folder), small_feed()
    kept = module.run(None, feed)
    for output in module.run(None, feed | {"x": -feed["x"]}):
        output[...] = 0
    del module
    gc.collect()
    assert_right(kept, feed)


def test_an_output_that_is_an_input_a_constant_or_another_output_is_a_copy():
    g = Graph()
    x = g.input("x", [4])
    doubled = g.op("Add", x, x)
    model = g.model(g.op("Identity", x), g.op("Identity", np.float32([7, 8])), doubled, g.op("Identity", doubled))
    module, given = sparsec.compile(model, verify=False), np.float32([1, 2, 3, 4])
    for _ in range(2):
        outputs = module.run(None, {"x": given})
        for output, right in zip(outputs, [[1, 2, 3, 4], [7, 8], [2, 4, 6, 8], [2, 4, 6, 8]], strict=True):
            assert output.tolist() == right
            output[...] = 0


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_pickle_holds_the_whole_module(folder, protocol):
    pickled = pickle.dumps(sparsec.load(folder, threads=3), protocol)
    folder.rename(folder.with_name("gone"))
    module = pickle.loads(pickled)
    assert (module.threads, module.layers) == (3, small_module().layers)
    assert_right(module.run(None, small_feed()), small_feed())
    assert_right(copy.deepcopy(module).run(None, small_feed()), small_feed())


def test_weights_may_travel_beside_a_pickle_and_are_checked():
    buffers = []
    pickled = pickle.dumps(small_module(), 5, buffer_callback=buffers.append)
    assert sum(buffer.raw().nbytes for buffer in buffers) > small_module().nbytes - len(pickled)
    for offset in (0, 4):
        moved = [at_offset(np.frombuffer(buffer, np.uint8), offset) for buffer in buffers]
        assert_right(pickle.loads(pickled, buffers=moved).run(None, small_feed()), small_feed())
    moved[-1][100] ^= 1
    with pytest.raises(sparsec.ModuleError, match="altered"):
        pickle.loads(pickled, buffers=moved)


def test_timed_kernels_follow_one_another_and_name_their_layers():
    kernels = small_module().time_kernels(small_feed())
    marks = [mark for kernel in kernels for mark in (kernel.start, kernel.end)]
    assert marks == sorted(marks)
    assert [layer for kernel in kernels for layer in kernel.layers] == ["up", "down"]


def test_loading_imports_numpy_alone_and_maps_the_weights(folder):
    script = """
        import sys, numpy
        before = set(sys.modules)
        import sparsec
        module = sparsec.load(sys.argv[1])
        module.run(None, {"x": numpy.ones((2, 48), "f"), "ids": [1, 2]})
        print({name.partition(".")[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names)
        print(*[line.split()[1] for line in open("/proc/self/maps") if "weights.bin" in line])
    """
    assert run_python(script, folder).splitlines() == ["{'sparsec'}", "r--s"]
