"""Every kind of tile and stencil, on random shapes and attributes, against onnxruntime."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsec import compiler, ir
from sparsec.formats.convolution.csf import Csf
from sparsec.formats.convolution.tiling import Tiling
from sparsec.formats.convolution.winograd import Winograd
from sparsec.ops import Convolution
from sparsec.options import Options
from sparsec.passes.geometry import convolution_geometry
from sparsec.passes.graph import graph_pass
from tests.graphs import Graph, onnxruntime_outputs
from tests.images import cpu_with, filters

LANES = st.sampled_from([4, 8, 16])


def quick(examples):
    return settings(max_examples=examples, deadline=None, derandomize=True, database=None)


@st.composite
def windows(draw, ranks=(1, 2, 2, 2), pads=3):
    """ONNX attributes, and three images that hold the window: the smallest, and two others."""
    rank = draw(st.sampled_from(ranks))

    def each(*choices):
        return [draw(st.sampled_from(choices)) for _ in range(rank)]

    size, strides, dilations = each(3, 1, 2, 3, 5, 8), each(1, 1, 2, 2, 3, 5), each(1, 1, 1, 2, 3)
    edges = [draw(st.integers(0, min(pads, taps - 1) if pads < 3 else pads)) for taps in size * 2]
    least = [max((size[a] - 1) * dilations[a] + 1 - edges[a] - edges[rank + a], 1) for a in range(rank)]
    images = [least, *([low + draw(st.integers(0, most)) for low in least] for most in (9, 70 if rank < 3 else 5))]
    return {"kernel_shape": size, "strides": strides, "dilations": dilations, "pads": edges}, images


def compare(g, y, channels, images, lanes, reformat=None):
    model = g.model(y)
    planned = compiler.plan(model, Options(threads=2, verify=False), cpu_with(lanes))

    def rewrite(graph):
        for var in graph:
            if (layer := graph.spec(var, Convolution)) and reformat:
                window = convolution_geometry(layer, graph.arguments(var)[0], var).window
                graph.replace(var, ir.call(replace(layer, format=reformat(window)), graph.arguments(var), var.ty))

    module = compiler.build(replace(planned, ir_module=graph_pass("Reformat", rewrite)(planned.ir_module)))
    for batch, image in zip((1, 3, 2), images, strict=True):
        feed = {"x": g.random(batch, channels, *image)}
        (got,), (right,) = module.run(None, feed), onnxruntime_outputs(model, feed)
        np.testing.assert_allclose(got, right, rtol=1e-4, atol=1e-4, strict=True)
    return module


def dynamic_input(g, channels, images):
    return g.input("x", ["batch", channels, *(f"size{axis}" for axis in range(len(images[0])))])


def with_epilogue(g, x, weight, **attributes):
    """The residual is the same convolution without its bias, so a kernel with no steps runs too."""
    y = g.op("Conv", x, weight, g.random(len(weight)), **attributes)
    return g.op("Relu", g.op("Add", y, g.op("Conv", x, weight * 0.5, **attributes)))


@quick(24)
@given(windows(), LANES, st.data())
def test_tiled_convolutions(case, lanes, data):
    attributes, images = case
    groups, inputs, outputs = (data.draw(st.integers(*bounds)) for bounds in ((1, 3), (2, 9), (1, 14)))
    sparsity = data.draw(st.sampled_from([0.8, 0.0, 0.97, 1.0]))
    family, block, height = data.draw(st.sampled_from([("csf", 1, 2), ("csf", 1, 1), ("bsr", 2, 1), ("dense", 4, 1)]))
    tall, strips = data.draw(st.sampled_from([(True, 1), (False, 1), (True, max(lanes // 8, 2))]))
    vectors, channels = data.draw(st.sampled_from([7, 1, 2, 4])), data.draw(st.integers(1, inputs))
    g = Graph()
    weight = filters(g, groups * outputs, inputs, *attributes["kernel_shape"], sparsity=sparsity)
    y = with_epilogue(g, dynamic_input(g, groups * inputs, images), weight, group=groups, **attributes)

    def reformat(window):
        return Csf(Tiling(window, lanes, vectors, strips, tall), channels, block, height, family)

    compare(g, y, groups * inputs, images, lanes, reformat)


@quick(6)
@given(windows(ranks=[2]), LANES, st.integers(1, 2), st.integers(1, 2), st.sampled_from([2, 4, 14]))
def test_paired_rows(case, lanes, groups, strips, vectors):
    attributes, images = case
    for name, value in (("kernel_shape", 3), ("strides", 1), ("dilations", 1)):
        attributes[name][0] = value
    images = [[height + 2, width] for height, width in images]
    g = Graph()
    weight = filters(g, groups * 7, 5, *attributes["kernel_shape"], sparsity=0.2)
    y = with_epilogue(g, dynamic_input(g, groups * 5, images), weight, group=groups, **attributes)
    compare(g, y, groups * 5, images, lanes, lambda window: Winograd(Tiling(window, lanes, vectors, strips), 2, 3))


@quick(8)
@given(windows(), LANES, st.integers(2, 5), st.integers(1, 2))
def test_depthwise_convolutions(case, lanes, channels, multiplier):
    attributes, images = case
    g = Graph()
    weight = filters(g, channels * multiplier, 1, *attributes["kernel_shape"], sparsity=0)
    y = with_epilogue(g, dynamic_input(g, channels, images), weight, group=channels, **attributes)
    compare(g, y, channels, images, lanes)


@quick(10)
@given(windows(pads=2), LANES, st.sampled_from([("MaxPool", None), ("AveragePool", 0), ("AveragePool", 1)]))
def test_pools(case, lanes, kind):
    (attributes, images), (operator, with_pads) = case, kind
    spans = [(taps - 1) * step for taps, step in zip(attributes["kernel_shape"], attributes["dilations"], strict=True)]
    images = [[size + span for size, span in zip(image, spans, strict=True)] for image in images]
    if with_pads is not None:
        attributes = attributes | {"count_include_pad": with_pads, "dilations": [1] * len(spans)}
    g = Graph()
    compare(g, g.op(operator, dynamic_input(g, 3, images), **attributes), 3, images, lanes)


@quick(4)
@given(windows(ranks=[3]), st.integers(1, 2))
def test_volumes_take_the_plain_path_and_say_so(case, groups):
    attributes, images = case
    g = Graph()
    weight = filters(g, 3 * groups, 2, *attributes["kernel_shape"], sparsity=0.5)
    y = with_epilogue(g, dynamic_input(g, 2 * groups, images), weight, group=groups, **attributes)
    layer = compare(g, y, 2 * groups, images, 8).layers[0]
    assert layer.format == "dense" and "more than two image axes" in layer.reason


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_padding_follows_a_dynamic_size(mode):
    g, images = Graph(), [(4, 4), (9, 14), (30, 21)]
    x = g.op("Conv", dynamic_input(g, 4, images), filters(g, 6, 4, 4, 3, sparsity=0.5), strides=[2, 2], auto_pad=mode)
    compare(g, g.op("Conv", x, filters(g, 6, 1, 2, 2, sparsity=0), group=6, auto_pad="SAME_UPPER"), 4, images, 8)


def test_a_window_too_large_to_stage_takes_the_plain_path():
    g, images = Graph(), [(130, 130), (131, 133), (130, 140)]
    y = g.op("Conv", dynamic_input(g, 1, images), filters(g, 2, 1, 130, 130))
    assert "too large to stage" in compare(g, y, 1, images, 8).layers[0].reason
