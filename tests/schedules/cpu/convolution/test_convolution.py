"""Every kind of tile and stencil, on random shapes and attributes, against onnxruntime."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsec
from sparsec import compiler, ir
from sparsec.formats.convolution.csf import Csf
from sparsec.formats.convolution.tiling import Tiling
from sparsec.formats.convolution.winograd import Winograd
from sparsec.ops import Convolution
from sparsec.options import Options
from sparsec.passes.geometry import convolution_geometry
from sparsec.passes.graph import graph_pass
from tests.graphs import Graph, assert_matches_onnxruntime, onnxruntime_outputs
from tests.images import cpu_with, filters
from tests.networks import kernels

LANES = st.sampled_from([4, 8, 16])


def quick(examples):
    return settings(max_examples=examples, deadline=None, derandomize=True, database=None)


@st.composite
def windows(draw, ranks=(1, 2, 2, 2), pads=3):
    """ONNX attributes, and three images that hold the window: the smallest, and two others."""
    rank = draw(st.sampled_from(ranks))

    def each(*choices):
        return [draw(st.sampled_from(choices)) for _ in range(rank)]

    size, strides, dilations = each(3, 1, 2, 3, 5, 8 if rank < 3 else 4), each(1, 1, 2, 2, 3, 5), each(1, 1, 1, 2, 3)
    edges = [draw(st.integers(0, min(pads, taps - 1) if pads < 3 else pads)) for taps in size * 2]
    least = [max((size[a] - 1) * dilations[a] + 1 - edges[a] - edges[rank + a], 1) for a in range(rank)]
    images = [least, *([low + draw(st.integers(0, most)) for low in least] for most in (9, 70 if rank < 3 else 5))]
    return {"kernel_shape": size, "strides": strides, "dilations": dilations, "pads": edges}, images


def compare(g, y, channels, images, lanes, reformat=None, **options):
    model = g.model(y)
    planned = compiler.plan(model, Options(threads=2, verify=False, **options), cpu_with(lanes))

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
@given(windows(ranks=(1, 2, 2, 3)), LANES, st.data())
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

    whole_rows, whole_columns = data.draw(st.sampled_from([(True, True), (False, True), (False, False)]))

    def reformat(window):
        part = replace(window, size=(window.size[0] if whole_rows else 1, window.size[1] if whole_columns else 1))
        return Csf(Tiling(part, lanes, vectors, strips, tall), channels, block, height, family)

    compare(g, y, groups * inputs, images, lanes, reformat)


@pytest.mark.parametrize("outputs", [(2, 1), (4, 1), (2, 2), (4, 2), (4, 4)])
@quick(2)
@given(windows(ranks=[2, 3]), LANES, st.integers(1, 2), st.integers(1, 2), st.sampled_from([2, 1, 3]))
def test_winograd(outputs, case, lanes, groups, strips, vectors):
    attributes, images = case
    for axis in [-2, -1][: 1 + (outputs[1] > 1)]:
        for name, value in (("kernel_shape", 3), ("strides", 1), ("dilations", 1)):
            attributes[name][axis] = value
    images = [[*depth, height + 2, width + 2] for *depth, height, width in images]
    g = Graph()
    weight = filters(g, groups * 7, 5, *attributes["kernel_shape"], sparsity=0.2)
    y = with_epilogue(g, dynamic_input(g, groups * 5, images), weight, group=groups, **attributes)

    def reformat(window):
        return Winograd(Tiling(window, lanes, vectors * outputs[0], strips), 2, 3, outputs)

    compare(g, y, groups * 5, images, lanes, reformat)


@pytest.mark.parametrize("strips", [1, 2, 4])
def test_winograd_on_widths_that_end_within_a_block(strips):
    g, images = Graph(), [(1, 3), (9, 18), (21, 71)]
    y = with_epilogue(g, dynamic_input(g, 11, images), filters(g, 19, 11, 3, 3, sparsity=0), pads=[1] * 4)
    compare(g, y, 11, images, 16, lambda window: Winograd(Tiling(window, 16, 8, strips), 11, 6, (4, 4)))


@quick(8)
@given(windows(ranks=(1, 2, 2, 3)), LANES, st.integers(2, 5), st.integers(1, 2))
def test_depthwise_convolutions(case, lanes, channels, multiplier):
    attributes, images = case
    g = Graph()
    weight = filters(g, channels * multiplier, 1, *attributes["kernel_shape"], sparsity=0)
    y = with_epilogue(g, dynamic_input(g, channels, images), weight, group=channels, **attributes)
    compare(g, y, channels, images, lanes)


@quick(20)
@given(
    windows(ranks=(1, 2, 2, 3), pads=2),
    LANES,
    st.sampled_from([("MaxPool", None), ("AveragePool", 0), ("AveragePool", 1)]),
)
def test_pools(case, lanes, kind):
    (attributes, images), (operator, with_pads) = case, kind
    spans = [(taps - 1) * step for taps, step in zip(attributes["kernel_shape"], attributes["dilations"], strict=True)]
    images = [[size + span for size, span in zip(image, spans, strict=True)] for image in images]
    if with_pads is not None:
        attributes = attributes | {"count_include_pad": with_pads, "dilations": [1] * len(spans)}
    g = Graph()
    compare(g, g.op(operator, dynamic_input(g, 3, images), **attributes), 3, images, lanes)


@pytest.mark.parametrize("lanes", [4, 16])
@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("MaxPool", {"kernel_shape": [13, 13], "pads": [6] * 4}),
        ("MaxPool", {"kernel_shape": [9, 12], "strides": [2, 7], "dilations": [1, 2], "pads": [4, 11, 4, 11]}),
        ("AveragePool", {"kernel_shape": [40, 40], "strides": [40, 40], "ceil_mode": 1}),
        (
            "AveragePool",
            {"kernel_shape": [9, 9], "strides": [3, 3], "pads": [4] * 4, "ceil_mode": 1, "count_include_pad": 1},
        ),
        ("AveragePool", {"kernel_shape": [2, 37], "strides": [1, 2], "pads": [0, 18, 0, 18]}),
        ("LpPool", {"kernel_shape": [8, 8], "pads": [4] * 4}),
    ],
)
def test_large_windows_of_a_pool(operator, attributes, lanes):
    g, images = Graph(), [(7, 7), (20, 33), (45, 81)]
    module = compare(g, g.op(operator, dynamic_input(g, 3, images), **attributes), 3, images, lanes)
    assert any(name.endswith("_pool") for name in kernels(module, {"x": g.random(1, 3, 7, 7)}))


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_a_pool_wider_than_its_image_is_a_reduction(operator):
    g, feed = Graph(), {"x": Graph().random(2, 5, 7, 7)}
    y = g.op(operator, g.input("x", [2, 5, 7, 7]), kernel_shape=[320, 320], strides=[320, 320], ceil_mode=1)
    assert not any("pool" in name for name in kernels(assert_matches_onnxruntime(g.model(y), feed), feed))


def test_a_wide_pool_that_counts_its_padding():
    g, feed = Graph(), {"x": Graph().random(1, 5, 14, 14)}
    window = {"kernel_shape": [500, 9], "strides": [500, 4], "pads": [1] * 4, "ceil_mode": 1, "count_include_pad": 1}
    module = assert_matches_onnxruntime(g.model(g.op("AveragePool", g.input("x", [1, 5, 14, 14]), **window)), feed)
    assert kernels(module, feed).count("padded_mean_pool") == 2


def test_a_large_max_pool_keeps_nan():
    g, x = Graph(), np.zeros((1, 1, 30, 30), np.float32)
    x[0, 0, 3, 20] = np.nan
    model = g.model(g.op("MaxPool", g.input("x", x.shape), kernel_shape=[9, 9], pads=[4] * 4))
    (y,) = sparsec.compile(model, verify=False).run(None, {"x": x})
    assert np.isnan(y[0, 0, :8, 16:25]).all() and np.isnan(y).sum() == 8 * 9


@quick(8)
@given(windows(ranks=(1, 2, 2, 3), pads=2), LANES, st.integers(1, 2))
def test_transposed_convolutions(case, lanes, groups):
    attributes, images = case
    g, extra = Graph(), [stride // 2 for stride in attributes["strides"]]
    weight, images = (
        filters(g, 3 * groups, 2, *attributes["kernel_shape"], sparsity=0.5),
        [np.add(i, 4) for i in images],
    )
    x = dynamic_input(g, 3 * groups, images)
    y = g.op("ConvTranspose", x, weight, g.random(2 * groups), group=groups, output_padding=extra, **attributes)
    module = compare(g, y, 3 * groups, images, lanes)
    assert "sum_windows" in kernels(module, {"x": g.random(1, 3 * groups, *images[0])})


@pytest.mark.parametrize(
    ("operator", "image", "shape", "attributes"),
    [
        ("Conv", (16, 5, 12, 12), (32, 16, 3, 3, 3), {"pads": [1] * 6}),
        ("Conv", (64, 5, 6, 7), (32, 64, 3, 1, 1), {"pads": [1, 0, 0] * 2}),
        ("Conv", (3, 4, 64, 64), (32, 3, 2, 16, 16), {"strides": [2, 16, 16]}),
        ("Conv", (64, 20, 20), (32, 64, 3, 3), {"pads": [24] * 4, "dilations": [24, 24]}),
        ("Conv", (1, 140, 140), (8, 1, 130, 130), {}),
        ("ConvTranspose", (64, 9, 9), (64, 8, 4, 4), {"strides": [2, 2]}),
        ("ConvTranspose", (128, 9, 9), (128, 8, 4, 4), {"strides": [2, 2], "group": 2}),
    ],
)
def test_every_kind_of_window_makes_a_sparse_layer(operator, image, shape, attributes):
    g = Graph()
    model = g.model(g.op(operator, g.input("x", [1, *image]), filters(g, *shape), **attributes))
    assert assert_matches_onnxruntime(model, {"x": g.random(1, *image)}).layers[0].format == "csf"


@quick(8)
@given(windows(), LANES, st.integers(1, 2))
def test_depthwise_convolutions_that_skip_their_zeros(case, lanes, multiplier):
    attributes, images = case
    g, attributes = Graph(), attributes | {"strides": [*attributes["strides"][:-1], 1]}
    weight = filters(g, 5 * multiplier, 1, *attributes["kernel_shape"], sparsity=0.6)
    weight[0], weight[1] = 0, 0.1
    y = with_epilogue(g, dynamic_input(g, 5, images), weight, group=5, **attributes)
    module = compare(g, y, 5, images, lanes, format="csr")
    assert "sparse_depthwise_convolution" in kernels(module, {"x": g.random(1, 5, *images[0])})


@pytest.mark.parametrize(("side", "sparsity", "format"), [(7, 0.9, "csr"), (7, 0, "dense"), (3, 0.5, "dense")])
def test_a_depthwise_layer_is_sparse_where_that_pays(side, sparsity, format):
    g = Graph()
    weight = filters(g, 32, 1, side, side, sparsity=sparsity)
    model = g.model(g.op("Conv", g.input("x", [2, 32, 7, 7]), weight, group=32, pads=[side // 2] * 4))
    assert assert_matches_onnxruntime(model, {"x": g.random(2, 32, 7, 7)}).layers[0].format == format


def test_prune_finds_the_weight_of_a_grouped_transposed_convolution(tmp_path):
    g = Graph()
    model = g.model(g.op("ConvTranspose", g.input("x", [1, 16, 5, 5]), g.random(16, 3, 4, 4), group=2))
    sparsec.prune(model, tmp_path / "pruned.onnx", sparsity=0.75, include="*")
    assert [layer.sparsity for layer in sparsec.compile(tmp_path / "pruned.onnx").layers] == [0.75]


@pytest.mark.parametrize(("taps", "stride", "dilation"), [(40, 20, 1), (70, 3, 2)])
def test_a_transposed_convolution_with_a_long_stride_or_window(taps, stride, dilation):
    g, images = Graph(), [(1, 1), (2, 5), (3, 20)]
    attributes = {"strides": [2, stride], "dilations": [1, dilation], "pads": [0, 7, 1, 3]}
    y = g.op("ConvTranspose", dynamic_input(g, 3, images), filters(g, 3, 2, 3, taps, sparsity=0.5), **attributes)
    assert "sum_windows" in kernels(compare(g, y, 3, images, 8), {"x": g.random(1, 3, 2, 2)})


@pytest.mark.parametrize(
    ("columns", "make"),
    [
        (3, lambda window: Csf(Tiling(window, 8, 4), 3, height=2)),
        (1, lambda window: Csf(Tiling(window, 8, 3, 2), 5, 4, family="dense")),
        (1, lambda window: Winograd(Tiling(window, 8, 8, 2), 3, 3, (4, 1))),
        (3, lambda window: Winograd(Tiling(window, 8, 4), 5, 3, (2, 1))),
    ],
)
def test_tiles_whose_rows_are_a_dilation_apart(columns, make):
    g, images = Graph(), [(2, 3), (23, 7), (47, 30)]
    y = with_epilogue(
        g, dynamic_input(g, 5, images), filters(g, 7, 5, 3, 3, sparsity=0.3), pads=[5] * 4, dilations=[5, 5]
    )
    compare(g, y, 5, images, 8, lambda window: make(replace(window, size=(3, columns), strides=(5, 1))))


def test_four_image_axes_take_the_plain_path_and_say_so():
    g = Graph()
    x, weight = g.random(1, 2, 3, 4, 3, 5), filters(g, 3, 2, 2, 2, 2, 2, sparsity=0.5)
    module = sparsec.compile(g.model(g.op("Conv", g.input("x", x.shape), weight)), verify=False)
    windows = np.lib.stride_tricks.sliding_window_view(x, (2,) * 4, (2, 3, 4, 5))
    np.testing.assert_allclose(
        module.run(None, {"x": x})[0], np.einsum("ncabdeijkl,ocijkl->noabde", windows, weight), atol=1e-5
    )
    assert "more than three image axes" in module.layers[0].reason


@pytest.mark.parametrize(("strips", "outputs"), [(1, (2, 1)), (2, (4, 4))])
def test_tiles_that_overlap_give_the_same_bits_on_any_threads(strips, outputs):
    """The last tile starts on an odd row, so Winograd's method pairs the shared rows otherwise than its neighbour."""
    g, images = Graph(), [(7, 8), (19, 20), (57, 57)]
    y = g.op("Conv", dynamic_input(g, 16, images), filters(g, 8, 16, 3, 3, sparsity=0), pads=[1] * 4)
    module = compare(g, y, 16, images, 8, lambda window: Winograd(Tiling(window, 8, 8, strips), 16, 4, outputs))
    x = g.random(1, 16, 57, 57)
    (first,) = module.with_threads(1).run(None, {"x": x})
    # Each row comes from the upper tile, as it does in an image that has no overlap.
    np.testing.assert_array_equal(first[:, :, :52], module.run(None, {"x": x[:, :, :56]})[0][:, :, :52])
    assert {module.run(None, {"x": x})[0].tobytes() for _ in range(300)} == {first.tobytes()}


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_padding_follows_a_dynamic_size(mode):
    g, images = Graph(), [(4, 4), (9, 14), (30, 21)]
    x = g.op("Conv", dynamic_input(g, 4, images), filters(g, 6, 4, 4, 3, sparsity=0.5), strides=[2, 2], auto_pad=mode)
    compare(g, g.op("Conv", x, filters(g, 6, 1, 2, 2, sparsity=0), group=6, auto_pad="SAME_UPPER"), 4, images, 8)


def test_the_compilers_own_choice_gives_the_same_bits_on_every_call():
    g = Graph()
    y = g.op("Conv", g.input("x", [1, 64, 57, 57]), filters(g, 64, 64, 3, 3, sparsity=0), pads=[1] * 4)
    feed = {"x": g.random(1, 64, 57, 57)}
    module = assert_matches_onnxruntime(g.model(y), feed, threads=2)
    assert len({hash(module.run(None, feed)[0].tobytes()) for _ in range(300)}) == 1
