import os
import signal
import threading
from functools import cache

import numpy as np
import pytest

import sparsec
from sparsec.verify import patience
from tests.frontend.onnx.operators.test_control import body
from tests.graphs import Graph
from tests.modules import assert_right, run_python, small_feed
from tests.runtime.test_stored import STORED

ENDLESS = 10**12


def looping(steps=None):
    g = Graph()
    x, count = g.input("x", [4]), steps or g.input("steps", [], "int64")
    carried = {"step": ([], "int64"), "going": ([], "bool"), "value": ([4], "float32")}
    inner = body(g, lambda _, going, value: [going, g.op("Add", value, 1.0)], **carried)
    return g.model(g.op("Loop", count, np.array(True), x, body=inner))


@cache
def outer_product():
    """Its intermediate tensors grow with the square and the cube of the input."""
    g = Graph()
    x = g.input("x", ["n", 1])
    square = g.op("Softmax", g.op("MatMul", x, g.op("Transpose", x)))
    cube = g.op("Softmax", g.op("Mul", g.op("Unsqueeze", square, [2]), g.op("Transpose", g.input("y", ["m", 1]))))
    return sparsec.compile(g.model(g.op("ReduceMax", cube)), verify=False)


def interrupted(work):
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            work()
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)


def test_ctrl_c_stops_a_loop_and_leaves_the_module_usable():
    module, x = sparsec.compile(looping(), verify=False), np.zeros(4, np.float32)
    for _ in range(2):
        interrupted(lambda: module.run(None, {"x": x, "steps": ENDLESS}))
        np.testing.assert_array_equal(module.run(None, {"x": x, "steps": 3})[0], x + 3)


def test_ctrl_c_stops_onnxruntime_too():
    from sparsec.frontend.onnx.read import read_model
    from sparsec.verify.reference import Reference

    reference = Reference(read_model(looping(ENDLESS)))
    interrupted(lambda: reference.run({"x": np.zeros(4, np.float32)}))


@pytest.mark.parametrize("inputs", [None, {"x": np.zeros(4, np.float32)}])
def test_verification_has_a_time_limit(monkeypatch, inputs):
    monkeypatch.setattr(patience, "SECONDS_A_RUN", 0.3)
    with pytest.warns(sparsec.SparsecWarning, match=r"not verified.*more than 0\.3 s"):
        sparsec.compile(looping(ENDLESS), inputs=inputs)


def test_trim_and_a_lack_of_memory_give_back_what_a_call_took(tmp_path):
    outer_product().save(tmp_path / "module")
    script = """
        import resource, sys, numpy, psutil, sparsec
        module, own = sparsec.load(sys.argv[1], threads=2), psutil.Process()
        def run(n, m):
            return module.run(None, {"x": numpy.ones((n, 1), "f"), "y": numpy.ones((m, 1), "f")})[0].item()
        def taken():
            return (own.memory_info().rss - start) >> 20
        small, start = run(300, 2), own.memory_info().rss
        run(3000, 2)
        print(taken(), module.trim() or taken())
        resource.setrlimit(resource.RLIMIT_AS, (own.memory_info().vms + (1 << 30),) * 2)
        try:
            run(3000, 1000)
        except sparsec.ModuleError as error:
            print(taken(), int("out of memory" in str(error) and run(300, 2) == small))
    """
    kept, trimmed, after_failure, usable = map(int, run_python(script, tmp_path / "module").split())
    assert kept > 50 and trimmed < 10 and after_failure < 10 and usable


def test_a_module_of_the_first_format_can_be_trimmed():
    module = sparsec.load(STORED / "format-1.sparsec")
    outputs = module.run(None, small_feed())
    module.trim()
    assert_right(outputs, small_feed())
    assert_right(module.run(None, small_feed()), small_feed())
