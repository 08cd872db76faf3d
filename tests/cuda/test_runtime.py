"""The module's CUDA runtime, on the emulator's driver."""

import gc
import multiprocessing
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import helper

import sparsec
from sparsec.runtime import toolchain
from tests.cuda.emulator import DeviceTensor, cuda_headers, with_device
from tests.graphs import Graph, assert_matches_onnxruntime


def chain():
    """Three launches: a gather with its check, then a softmax."""
    g = Graph()
    picked = g.op("Gather", g.input("x", ["rows", 8]), g.input("at", ["count"], "int64"), name="pick")
    return g.model(g.op("Softmax", picked))


def feed(rows=5, count=3):
    return {"x": np.random.default_rng(rows).random((rows, 8), np.float32), "at": np.arange(count) % rows}


def softmax_of(inputs):
    powers = np.exp(inputs["x"][inputs["at"]])
    return powers / powers.sum(axis=1, keepdims=True)


def assert_right(output, inputs):
    np.testing.assert_allclose(np.asarray(output), softmax_of(inputs), rtol=1e-5)


@pytest.fixture
def module(emulator):
    return sparsec.compile(chain(), "cuda", "sm_90", verify=False)


@contextmanager
def setting(emulator, name, value):
    variable = emulator.variable(name)
    before, variable.value = variable.value, value
    try:
        yield
    finally:
        variable.value = before


def increase(emulator, names, action):
    before = [emulator.variable(name).value for name in names]
    action()
    return [emulator.variable(name).value - value for name, value in zip(names, before, strict=True)]


def test_the_declarations_are_those_of_cuda_h(toolkit):
    source = """#include "cuda_driver.h"
        #undef cuEventElapsedTime
        CUresult cuEventElapsedTime(float*, CUevent, CUevent); /* cuda.h now names only its successor */
        #define SAME(name, ...) name,
        Driver driver = {DRIVER_FUNCTIONS(SAME)};"""
    includes = [f"-I{toolchain.NATIVE}", "-include", cuda_headers() / "cuda.h"]
    done = subprocess.run(
        ["gcc", *includes, "-Werror", "-fsyntax-only", "-xc", "-"], input=source, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr


def test_a_repeated_call_is_one_graph_launch_and_never_a_stale_one(emulator, module):
    def call(rows, count):
        inputs = feed(rows, count)
        inputs["x"] += np.random.default_rng().random(8, np.float32)
        return increase(
            emulator, ["launches", "graph_launches"], lambda: assert_right(module.run(None, inputs)[0], inputs)
        )

    assert [call(5, 9), call(5, 9), call(5, 2), call(5, 9), call(5, 2)] == [[3, 0], [0, 1], [3, 0], [0, 1], [0, 1]]
    assert call(50, 40)[1] == 0  # all memory moves
    assert [call(5, 9), call(6, 10)] == [[0, 1], [0, 1]]
    for count in [*range(1, 80, 4)] * 2:  # more grids than graphs are kept
        call(5, count)


def test_new_addresses_update_the_graph(emulator, module):
    """As with PyTorch: each call has new tensors, and the caller keeps the outputs."""
    calls = []

    def call():
        inputs = feed() | {"x": np.random.default_rng(len(calls)).random((5, 8), np.float32)}
        calls.append((module.run(None, inputs | {"x": emulator.tensor(inputs["x"])})[0], inputs))

    counts = [increase(emulator, ["launches", "graph_launches", "graph_updates"], call) for _ in range(4)]
    assert counts == [[3, 0, 0], [0, 1, 0], [0, 1, 2], [0, 1, 2]]
    for output, inputs in calls:
        assert_right(output, inputs)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_leaves_the_driver_alone(emulator):
    modules = [sparsec.compile(chain(), "cuda", "sm_90", verify=False)]
    modules[0].run(None, feed())
    gc.collect()

    def child():
        with pytest.raises(sparsec.ModuleError, match=r"before a fork.*spawn"):
            modules[0].run(None, feed())
        assert increase(emulator, ["objects"], lambda: (modules.clear(), gc.collect())) == [0]

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert_right(modules[0].run(None, feed())[0], feed())


def test_device_tensors_go_in_and_out_with_no_copy(emulator, module):
    inputs = feed()
    tensors = {name: emulator.tensor(array) for name, array in inputs.items()}
    module.run(None, tensors)
    outputs = []
    refusal_record = 16
    assert increase(emulator, ["copied_bytes"], lambda: outputs.extend(module.run(None, tensors))) == [refusal_record]
    assert (outputs[0].shape, outputs[0].dtype, outputs[0].__dlpack_device__()) == ((3, 8), np.float32, (2, 0))
    assert_right(outputs[0], inputs)
    again = module.run(None, {"x": outputs[0], "at": np.array([2])})[0]
    assert_right(again, {"x": softmax_of(inputs), "at": [2]})


def shared_on(stream, output):
    """What another library takes. The emulator's memory is the host's."""
    capsule, device = with_device(output.__dlpack__(stream=stream, max_version=(1, 0)), 1, 0)
    assert device == (2, 0)
    return np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))


def on_device(emulator, inputs):
    return inputs | {"x": emulator.tensor(inputs["x"])}


@pytest.mark.parametrize("readers", ["default", "one", "three"])
def test_reusing_an_output_waits_for_its_readers_and_for_nobody_else(emulator, module, readers):
    streams = [1] if readers == "default" else [emulator.other_stream() for _ in range(1 + 2 * (readers == "three"))]
    output = module.run(None, on_device(emulator, feed()))[0]
    address, (unrelated, *late) = shared_on(1, output).ctypes.data, np.zeros((1 + len(streams), 3, 8), np.float32)
    for stream, copy in zip(streams, late, strict=True):
        emulator.read_later(stream, shared_on(stream, output), copy)
    emulator.read_later(emulator.other_stream(), emulator.tensor(np.ones((3, 8), np.float32)).view, unrelated)
    del output

    assert shared_on(1, module.run(None, on_device(emulator, feed(4)))[0]).ctypes.data == address
    for copy in late:
        assert_right(copy, feed())
    assert not unrelated.any()


@pytest.mark.parametrize("told", [-1, 0x7654321], ids=["withheld", "invalid"])
def test_a_reader_whose_stream_is_unknown_is_awaited_too(emulator, module, told):
    late, output = np.zeros((3, 8), np.float32), module.run(None, on_device(emulator, feed()))[0]
    emulator.read_later(emulator.other_stream(), shared_on(told, output), late)
    del output
    module.run(None, on_device(emulator, feed(4)))
    assert_right(late, feed())


def test_outputs_of_changing_sizes_never_stall_the_context(emulator, module):
    def call(*counts):
        for count in counts:
            module.run(None, feed(count=count) | {"x": x})

    x = emulator.tensor(feed()["x"])
    call(243, 1, 9, 81)
    gc.collect()
    assert increase(emulator, ["context_waits"], lambda: call(1, 81, 9, 243, 1)) == [0]


def test_a_shared_output_outlives_later_calls_and_the_module(emulator):
    module, inputs = sparsec.compile(chain(), "cuda", "sm_90", verify=False), feed()
    output = module.run(None, inputs | {"x": emulator.tensor(inputs["x"])})[0]
    shared = shared_on(1, output)
    del output
    other = feed(7) | {"x": emulator.tensor(feed(7)["x"])}
    module.run(None, other)
    assert increase(emulator, ["objects"], lambda m=module: [m.run(None, other) and None for _ in range(5)]) <= [1]
    del module
    gc.collect()
    assert_right(shared, inputs)


def test_a_misaligned_device_tensor_is_copied(emulator):
    g = Graph()
    module = sparsec.compile(g.model(g.linear(g.input("x", [1, 64]), 64, 8, 0)), "cuda", "sm_90", verify=False)
    x = g.random(1, 64)
    np.testing.assert_array_equal(module.run(None, {"x": emulator.tensor(x, 4)})[0], module.run(None, {"x": x})[0])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: DeviceTensor(x.view, 1), "on GPU 1"),
        (lambda x: DeviceTensor(x.view[::2]), "not contiguous"),
        (lambda x: DeviceTensor(x.view.view(np.int32)), "type int32"),
        (lambda x: DeviceTensor(x.view[0]), r"shape \[8\]"),
        (lambda x: DeviceTensor(x.view.reshape(10, 4)), "size 4"),
    ],
)
def test_a_wrong_device_tensor_is_refused(emulator, module, spoil, message):
    with pytest.raises(sparsec.InputError, match=message):
        module.run(None, feed() | {"x": spoil(emulator.tensor(feed()["x"]))})


def test_an_index_out_of_range_is_refused_from_a_graph_too(module):
    for _ in range(3):
        with pytest.raises(sparsec.InputError, match="index -6 is out of range in node 'pick'"):
            module.run(None, feed() | {"at": np.array([0, -6, 1])})
        assert_right(module.run(None, feed())[0], feed())
    with pytest.raises(sparsec.InputError, match="every index is out of range"):
        module.run(None, feed() | {"x": np.empty((0, 8), np.float32)})
    assert module.run(None, feed(count=0))[0].shape == (0, 8)


def test_a_branch_on_the_gpus_data(emulator):
    g = Graph()
    x = g.input("x", [4])
    branches = {
        f"{side}_branch": helper.make_graph(
            [helper.make_node(kind, [x], [side])], side, [], [helper.make_tensor_value_info(side, 1, [4])]
        )
        for side, kind in (("then", "Exp"), ("else", "Neg"))
    }
    model = g.model(g.op("Abs", g.op("If", g.op("Greater", g.op("ReduceSum", x, keepdims=0), 0.0), **branches)))
    feeds = [{"x": np.full(4, value, np.float32)} for value in (1, -2, 3, -4)]
    assert_matches_onnxruntime(model, *feeds, target="cuda")


def test_threads_share_a_module_and_closing_frees_everything(emulator):
    def use():
        module = sparsec.compile(chain(), "cuda", "sm_90", verify=False)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: assert_right(module.run(None, feed(n % 3 + 1))[0], feed(n % 3 + 1)), range(24)))
        assert all(kernel.end > kernel.start for kernel in module.time_kernels(feed()))

    gc.collect()
    assert increase(emulator, ["objects"], lambda: (use(), gc.collect())) == [0]


def test_trim_gives_back_all_but_the_outputs_that_are_held(emulator, module):
    inputs = {name: emulator.tensor(array) for name, array in feed().items()}
    module._library()
    gc.collect()
    held = []

    def use():
        held.extend(module.run(None, inputs))
        module.run(None, inputs)
        module.run(None, feed(count=50))
        module.trim()

    assert increase(emulator, ["objects"], use) == [1]
    assert_right(held[0], feed())
    assert_right(module.run(None, inputs)[0], feed())


def test_running_out_of_memory_is_an_error_that_passes(emulator, module):
    module.run(None, feed())
    with setting(emulator, "free_bytes", 1000), pytest.raises(sparsec.ModuleError, match=r"out of memory.*smaller"):
        module.run(None, feed(count=100))
    assert_right(module.run(None, feed(count=100))[0], feed(count=100))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": 0}, "finds none; check CUDA_VISIBLE_DEVICES"),
        ({"version": 11080}, r"too old: it supports CUDA 11\.8"),
        ({"has_binary": 0, "major": 8}, "compiled for sm_90, and the emulator is sm_80; compile it again"),
        ({"has_binary": 0, "major": 7}, "needs sm_80 or later"),
        ({"free_bytes": 0}, "out of memory"),
    ],
)
def test_load_says_why_this_gpu_will_not_do(emulator, module, tmp_path, settings, message):
    module.save(tmp_path / "module")

    def load():
        with ExitStack() as stack, pytest.raises(sparsec.ModuleError, match=message):
            for name, value in settings.items():
                stack.enter_context(setting(emulator, name, value))
            sparsec.load(tmp_path / "module")

    gc.collect()
    assert increase(emulator, ["objects"], load) == [0]
