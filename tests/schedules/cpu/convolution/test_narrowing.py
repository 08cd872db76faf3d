"""Convolutions at precision=16."""

from dataclasses import replace

import numpy as np
import pytest

import sparsec
from sparsec import compiler, hardware, ir
from sparsec.errors import SparsecWarning
from sparsec.formats.convolution.csf import Csf
from sparsec.formats.convolution.tiling import Tiling
from sparsec.methods.cpu.tiled_convolution import TiledConvolution
from sparsec.ops import Convolution
from sparsec.options import Options
from sparsec.passes.geometry import convolution_geometry
from sparsec.passes.graph import graph_pass
from sparsec.schedules.cpu.encodings.encoded import Encoded
from sparsec.schedules.cpu.encodings.scaled import Q15
from tests.graphs import Graph, onnxruntime_outputs
from tests.images import conv, cpu_with, filters
from tests.modules import run_emulated


def error_of(got, model, feed):
    (right,) = onnxruntime_outputs(model, feed)
    return np.linalg.norm(got - right) / np.linalg.norm(right)


def block(batch=1, side=20, sparsity=0.7):
    g = Graph()
    x = g.input("x", [batch, 64, side, side])
    y = conv(g, g.op("Relu", conv(g, x, 64, 96, 3, sparsity)), 96, 64, 1, sparsity)
    return g.model(g.op("Add", y, x)), {"x": g.random(batch, 64, side, side)}


@pytest.mark.parametrize(
    ("lanes", "window", "attributes", "tile", "tree"),
    [
        (8, (3, 3), {"pads": [1] * 4}, (7, 1, True), (4, 1, 2, "csf")),
        (8, (3, 3), {"strides": [2, 2], "group": 2}, (3, 4, True), (2, 4, 1, "dense")),
        (8, (1, 1), {}, (5, 1, False), (7, 1, 2, "csf")),
        (4, (1, 5), {"pads": [0, 2] * 2}, (4, 2, True), (3, 2, 1, "bsr")),
        (16, (3, 2), {"dilations": [2, 3]}, (1, 1, False), (10, 1, 1, "csf")),
        (16, (2, 3, 3), {"pads": [1] * 6}, (4, 2, True), (4, 1, 1, "csf")),
    ],
)
def test_every_kind_of_tile(lanes, window, attributes, tile, tree):
    g, cpu = Graph(), cpu_with(lanes)
    weight = filters(g, 14, 10 // attributes.get("group", 1), *window, sparsity=0.6)
    x = g.input("x", ["batch", 10, *(f"size{axis}" for axis in range(len(window)))])
    model = g.model(g.op("Relu", g.op("Conv", x, weight, g.random(14, scale=0.3), **attributes)))
    planned = compiler.plan(model, Options(threads=2, precision=16), cpu)

    def rewrite(graph):
        for var in graph:
            if layer := graph.spec(var, Convolution):
                own = convolution_geometry(layer, graph.arguments(var)[0], var).window
                format = Encoded(Csf(Tiling(own, 2 * lanes, *tile), *tree), Q15())
                chosen = replace(layer, method=TiledConvolution(cpu, Q15()), format=format)
                graph.replace(var, ir.call(chosen, graph.arguments(var), var.ty))

    module = compiler.build(replace(planned, ir_module=graph_pass("Reformat", rewrite)(planned.ir_module)))
    for batch, side in ((3, 5), (1, 23), (2, 41)):
        feed = {"x": g.random(batch, 10, *[3, side, side][-len(window) :])}
        (got,) = module.run(None, feed)
        assert 1e-6 < error_of(got, model, feed) < 2e-3
        assert {module.run(None, feed)[0].tobytes() for _ in range(20)} == {got.tobytes()}


def test_the_cost_model_takes_it_only_when_it_is_allowed_and_verification_states_the_error():
    model, feed = block()
    with pytest.warns(SparsecWarning, match="precision=16 changes the outputs"):
        module = sparsec.compile(model, precision=16, arch=hardware.host_cpu().arch)  # not one core's own prices
    assert module.layers[0].format == "csf-q15"  # the gain of the 1×1 layer depends on the processor
    assert error_of(module.run(None, feed)[0], model, feed) < 3e-3
    assert [layer.format for layer in compiler.plan(model, Options()).layers] == ["csf"] * 2


def test_one_image_never_spoils_another():
    model, feed = block(batch=5, side=7)
    module = sparsec.compile(model, precision=16, format="csf-q15", verify=False)
    for image, value in enumerate((np.nan, np.inf, 1e30)):
        feed["x"][image, 5, 3, 3] = value
    feed["x"][3] = 0
    (got,), (right,) = module.run(None, feed), onnxruntime_outputs(model, feed)
    assert not np.isfinite(got[:2, :, 3, 3]).all(axis=1).any()
    for image in (2, 3, 4):
        np.testing.assert_allclose(got[image], right[image], atol=5e-3 * np.abs(right[image]).max())


def test_on_arm():
    model, feed = block(side=9)
    module = sparsec.compile(model, arch="aarch64", precision=16, format="csf-q15", verify=False)
    assert 1e-6 < error_of(run_emulated(module, feed)[0][0], model, feed) < 3e-3
