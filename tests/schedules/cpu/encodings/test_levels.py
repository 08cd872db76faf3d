"""Every instruction set gives the exact sums. Those that this machine lacks run under qemu, or are emulated."""

import re
from dataclasses import replace

import numpy as np
import pytest

import sparsec
from sparsec import compiler, hardware
from sparsec.ir import spec_of
from sparsec.methods.cpu import word_formats
from sparsec.ops import Linear
from sparsec.options import Options
from sparsec.passes.graph import values_of
from sparsec.schedules.cpu.integer.dot import dot_for
from tests.modules import run_emulated
from tests.quantised_graphs import QuantisedGraph

FAMILIES = ("dense", "bsr", "sell")
FORMATS = {"dense*": "dense-int8", "bsr": "bsr1x4-int8", "sell*": "sell-int8"}
VNNI = hardware.CPUS["x86-64-v4-vnni"]


def exact_case(inputs, outputs, token_counts, convolution="sell"):
    """A product in each format, and a convolution. The first rows and tokens make the largest sums that there are."""
    g = QuantisedGraph()
    x, results = g.input("x", ("n", inputs), "uint8"), []
    weight = g.levels(outputs, inputs, sparsity=0.8)
    weight[:3, :12], weight[-1] = np.array([[127], [-128], [0]]), 0
    for family in FAMILIES:
        results.append(g.op("MatMulInteger", x, weight.T, np.array(7, np.uint8), name=family))
    image = g.op("Reshape", g.op("Transpose", x), [1, inputs, -1])
    results.append(
        g.op("ConvInteger", image, weight[..., None], np.array(7, np.uint8), name=f"{convolution} convolution")
    )
    feeds = [{"x": g.rng.integers(0, 256, (tokens, inputs), np.uint8)} for tokens in token_counts]
    for feed in feeds:
        feed["x"][0] = 255
    return g.model(*((result, "int32") for result in results)), weight, feeds


def assert_exact(outputs, weight, feed):
    right = (feed["x"].astype(np.int64) - 7) @ weight.T
    for got in (*outputs[:-1], outputs[-1][0].T):
        np.testing.assert_array_equal(got, right)


@pytest.mark.parametrize("emulated_vnni", [False, True])
def test_sums_are_exact_at_the_edges_of_tiles(emulated_vnni):
    """The emulation has VNNI's vectors, tiles and packing, and spells out the one instruction."""
    cpu = hardware.host_cpu()
    if emulated_vnni:
        features = tuple(feature for feature in cpu.features if not feature.startswith(("avx512", "avx_vnni", "asimd")))
        cpu = replace(cpu, lanes=16, registers=32, features=features, l1_bytes=VNNI.l1_bytes)
        assert replace(dot_for(cpu), name="vnni") == dot_for(VNNI)
    model, weight, feeds = exact_case(1101, 39, (1, 16, 17, 33, 63, 64, 65, 130))
    module = compiler.build(compiler.plan(model, Options(layer_formats=FORMATS, threads=2), cpu))
    assert [layer.format for layer in module.layers] == ["dense-int8", "bsr1x4-int8", "sell-int8", "sell-int8"]
    for feed in feeds:
        assert_exact(module.run(None, feed), weight, feed)


@pytest.mark.parametrize("run", [2, 4])
def test_runs_in_16_bits_are_exact(run, monkeypatch):
    """Without VNNI, x86 adds so many words' products before it widens them."""
    monkeypatch.setattr(word_formats, "_RUNS", (run,))
    model, weight, feeds = exact_case(1101, 39, (17, 130), convolution="dense")
    planned = compiler.plan(model, Options(arch="x86-64-v2", layer_formats=FORMATS))
    calls = (spec_of(value, Linear) for value in values_of(planned.ir_module["main"].body))
    assert {layer.format.format.word.run for layer in calls if layer and not layer.format.is_dense} == {run}
    module = compiler.build(planned)
    for outputs, feed in zip(run_emulated(module, *feeds), feeds, strict=True):
        assert_exact(outputs, weight, feed)


def test_a_dense_layer_is_exact_for_the_inputs_that_are_worst_for_each_row():
    g = QuantisedGraph()
    spreads = np.geomspace(1, 90, 37)[:, None]
    weight = g.rng.normal(spreads * g.rng.uniform(-1, 1, (37, 1)), spreads, (37, 790)).clip(-128, 127).astype(np.int8)
    model = g.model((g.op("MatMulInteger", g.input("x", (74, 790), "uint8"), weight.T), "int32"))
    x = np.concatenate([weight > 0, weight < 0]) * np.uint8(255)
    (got,) = sparsec.compile(model, format="dense-int8", verify=False).run(None, {"x": x})
    np.testing.assert_array_equal(got, x.astype(np.int64) @ weight.T)


@pytest.mark.parametrize(
    ("arch", "core"), [("aarch64-dotprod", "max"), ("aarch64", "cortex-a53"), ("x86-64-v2", "Nehalem")]
)
def test_other_processors_under_qemu(arch, core):
    model, weight, feeds = exact_case(70, 9, (5, 70))
    module = sparsec.compile(model, arch=arch, layer_formats=FORMATS, verify=False)
    assert all(layer.format.endswith("-int8") for layer in module.layers)
    for outputs, feed in zip(run_emulated(module, *feeds, cpu=core), feeds, strict=True):
        assert_exact(outputs, weight, feed)


def test_vnni_takes_the_weights_as_its_signed_operand(tmp_path):
    """AT&T syntax names that one first. Only a weight is ever broadcast."""
    sparsec.compile(exact_case(70, 9, ())[0], arch=VNNI.arch, layer_formats=FORMATS, verify=False, dump_ir=tmp_path)
    products = [path.read_text() for path in tmp_path.glob("3-code/*_int8_product_*.s")]
    assert len(products) >= len(FAMILIES)
    for code in products:
        assert "vextracti64x4" not in code  # a store in two halves
        written, signed = {}, []
        for instruction, first, last in re.findall(r"^\t(v\w+)\t(\S+?),? .*?(%zmm\d+)$", code, re.MULTILINE):
            if instruction.startswith("vpdp"):
                signed.append((instruction, "vpbroadcastd" if "1to16" in first else written.get(first)))
            written[last] = instruction
        assert set(signed) == {("vpdpbusd", "vpbroadcastd")}
