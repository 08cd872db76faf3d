"""Threads, fork and long lives. What counts threads or memory runs in a process of its own."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparsec
from tests.graphs import Graph
from tests.modules import assert_right, run_python, small_feed, small_module

PRELUDE = """
        import os, sys, time, numpy, sparsec
        def feed(batch):
            return {"x": numpy.linspace(-1, 1, batch * 48, dtype="f").reshape(-1, 48), "ids": numpy.arange(batch) % 50}
        def workers():
            tasks = [f"/proc/self/task/{task}" for task in os.listdir("/proc/self/task")]
            return [task for task in tasks if open(f"{task}/comm").read() == "sparsec\\n"]
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
"""


def test_eight_threads_with_mixed_shapes_get_their_own_answers():
    module = small_module().with_threads(3)
    feeds = [small_feed(batch) for batch in (0, 1, 5, 16, 33, 64, 130, 300)]
    answers = [module.run(None, feed) for feed in feeds]
    for outputs, feed in zip(answers, feeds, strict=True):
        assert_right(outputs, feed)

    def call_often(seed):
        for choice in np.random.default_rng(seed).integers(0, len(feeds), 500):
            assert all(map(np.array_equal, module.run(None, feeds[choice]), answers[choice]))
            if choice == seed:
                with pytest.raises(sparsec.InputError, match=str(1000 + seed)):
                    module.run(None, small_feed(1) | {"ids": [1000 + seed]})

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(call_often, range(8)))


def test_a_call_releases_the_gil():
    module, feed, ticks = small_module().with_threads(1), small_feed(20_000), []
    module.run(None, feed)
    go = threading.Event()
    other = threading.Thread(target=lambda: go.wait() and ticks.append(1))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that the other thread runs only if this one lets go
    try:
        go.set()
        ran = any(module.run(None, feed) and ticks for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert ran


def test_each_module_has_its_own_threads_which_sleep_and_end_with_it(folder):
    script = """
        allowed = os.sched_getaffinity(0)
        modules = [sparsec.load(sys.argv[1], threads) for threads in (1, 2, 5)]
        for module in modules:
            module.run(None, feed(2000))
            print(len(workers()))
        assert all(os.sched_getaffinity(int(task)) == allowed for task in os.listdir("/proc/self/task"))
        while any(open(f"{task}/stat").read().split()[2] != "S" for task in workers()):
            time.sleep(0.01)
        before = time.process_time()
        time.sleep(0.2)
        assert time.process_time() - before < 0.02
        del modules, module
        time.sleep(0.05)
        print(len(workers()))
        os.sched_setaffinity(0, [min(allowed)])
        print(sparsec.load(sys.argv[1]).threads)
    """
    assert run_python(PRELUDE + script, folder).split() == ["0", "1", "5", "0", "1"]


def test_a_child_forked_during_calls_has_threads_of_its_own(folder):
    script = """
        import multiprocessing, threading
        module = sparsec.load(sys.argv[1], threads=3)
        right = module.run(None, feed(2000))[0]
        def call_for_ever():
            while True:
                module.run(None, feed(2000))
        threading.Thread(target=call_for_ever, daemon=True).start()
        for _ in range(10):
            if os.fork() == 0:
                os._exit(not (numpy.array_equal(module.run(None, feed(2000))[0], right) and len(workers()) == 2))
            assert os.wait()[1] == 0
        with multiprocessing.get_context("fork").Pool(2) as pool:
            outputs = pool.starmap(module.run, [(None, feed(2000))] * 2)
        print(all(numpy.array_equal(output[0], right) for output in outputs))
    """
    assert run_python(PRELUDE + script, folder) == "True\n"


def test_a_forked_child_may_free_a_module_that_it_never_ran(folder):
    script = """
        module = sparsec.load(sys.argv[1], threads=3)
        module.run(None, feed(2000))
        if os.fork() == 0:
            del module
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]), len(module.run(None, feed(2000))[0]))
    """
    assert run_python(PRELUDE + script, folder) == "7 2000\n"


def test_memory_stays_flat_over_many_calls_and_loads(folder):
    script = """
        module, feeds = sparsec.load(sys.argv[1], threads=2), [feed(batch) for batch in (1, 9, 40)]
        def call(count):
            for number in range(count):
                module.run(None, feeds[number % 3])
                try:
                    module.run(None, feeds[2] | {"ids": feeds[2]["ids"] + 50})
                except sparsec.InputError:
                    pass
        def load(count):
            for _ in range(count):
                sparsec.load(sys.argv[1], threads=2).run(None, feed(500))
        for work, count in ((call, 10_000), (load, 200)):
            work(count // 4)
            before, files = resident(), len(os.listdir("/proc/self/fd"))
            work(count)
            print(resident() - before)
            assert len(os.listdir("/proc/self/fd")) == files
        del module
        assert "module-" not in open("/proc/self/maps").read()
    """
    assert all(int(growth) < 512 << 10 for growth in run_python(PRELUDE + script, folder).split())


def test_a_call_in_the_steady_state_touches_no_new_memory(folder):
    script = """
        import resource
        module, feeds = sparsec.load(sys.argv[1], threads=1), [feed(batch) for batch in (3000, 20, 1000)]
        for _ in range(2):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            for inputs in feeds * 20:
                module.run(None, inputs)
            print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    """
    first, later = map(int, run_python(PRELUDE + script, folder).split())
    assert later < 60 < first


def test_a_large_output_s_memory_is_reused_only_once_nothing_views_it():
    module, feed = small_module().with_threads(1), small_feed(4000)
    view = module.run(None, feed)[1][::2]
    address, values = view.ctypes.data, view.copy()
    other = module.run(None, feed | {"x": -feed["x"]})
    assert np.array_equal(view, values)
    del view
    rival = np.empty((4001, 48), np.float32)  # would take that memory if it had been freed
    assert module.run(None, feed)[1].ctypes.data == address != rival.ctypes.data
    for batch in (9000, 400, 4000):
        other = module.run(None, small_feed(batch))
        assert_right(other, small_feed(batch))


def test_a_call_that_needs_too_much_memory_is_an_error():
    g = Graph()
    column = g.input("column", ["n", 1])
    square = g.op("Add", column, g.op("Transpose", column))
    module = sparsec.compile(g.model(g.op("Add", g.op("Unsqueeze", square, [1]), column)), verify=False)
    with pytest.raises(sparsec.ModuleError, match="out of memory"):
        module.run(None, {"column": np.zeros((1 << 24, 1), np.float32)})
    assert module.run(None, {"column": np.ones((2, 1), np.float32)})[0].tolist() == [[[3, 3]] * 2] * 2
