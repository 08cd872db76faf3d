import json
from itertools import pairwise

import pytest

import sparsec
from sparsec.runtime.module import KernelTime, Module
from tests.graphs import Graph

pytestmark = pytest.mark.filterwarnings("ignore:the times vary")


@pytest.fixture(scope="module")
def model():
    g = Graph()
    x = g.op("Relu", g.linear(g.input("x", [64, 128]), 128, 256, name="up"))
    return g.model(g.op("Softmax", g.linear(x, 256, 32, 0, name="head")))


def test_kernels_have_the_users_names_and_a_trace(model, tmp_path):
    result = sparsec.profile(model, threads=1, seconds=0.02, trace=tmp_path / "trace.json")
    assert [kernel.name for kernel in result.kernels if kernel.layers] == ["up", "head"]
    assert sum(kernel.share for kernel in result.kernels) == pytest.approx(1)
    assert result.real_speedup == result.onnxruntime_seconds / result.seconds
    assert result.real_speedup == pytest.approx(result.theoretical_speedup / (1 + result.overhead))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"up", "head"} < {event["name"] for event in events}
    assert all(event["ph"] == "X" and event["dur"] >= 0 for event in events)
    assert all(first["ts"] + first["dur"] <= second["ts"] + 1e-3 for first, second in pairwise(events))


def test_rates_and_the_gap_follow_from_the_kernel_times(model, monkeypatch):
    def time_kernels(module, _):
        up = 8.0 if module.layers[0].format == "dense" else 2.0
        return [
            KernelTime("to_panels_0123abcd", (), 0, 1),
            KernelTime("pack", ("up",), 1, 1.5),
            KernelTime("product", ("up",), 1.5, 1 + up),
            KernelTime("product", ("head",), 1 + up, 2 + up),
        ]

    monkeypatch.setattr(Module, "time_kernels", time_kernels)
    result = sparsec.profile(model, threads=1, seconds=0.01)
    edge, up, head = result.kernels
    layer = result.analysis.layers[0]
    density = 1 - layer.sparsity
    assert (edge.name, edge.share, edge.real_speedup, result.kernel_seconds) == ("to_panels", 0.25, None, 4)
    assert (up.seconds, up.real_speedup, head.real_speedup, head.overhead) == (2, 4, 1, 0)
    assert up.overhead == pytest.approx(1 / density / 4 - 1)
    assert up.flops_per_second == pytest.approx(64 * 128 * 256 * density)
    assert up.bytes_per_second == (layer.bytes + 4 * 64 * (128 + 256)) / 2


def test_a_module_for_another_machine_is_refused():
    g = Graph()
    foreign = "aarch64" if sparsec.hardware.host_cpu().arch.startswith("x86") else "x86-64-v3"
    with pytest.raises(sparsec.UnsupportedError, match="cannot be timed on this machine"):
        sparsec.profile(g.model(g.op("Relu", g.input("x", [4]))), arch=foreign)
