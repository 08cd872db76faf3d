"""Small networks through the whole compiler: fusion, formats, channel removal and simplification."""

import numpy as np
import pytest

import sparsec
from tests.graphs import Graph, assert_matches_onnxruntime, onnxruntime_outputs
from tests.images import batch_norm, conv, filters
from tests.modules import run_emulated


def image_graph(channels):
    g = Graph()
    return g, g.input("x", ["batch", channels, "height", "width"])


def check(g, *outputs, channels, **options):
    """Returns the layers by name, and the kernels that a run calls."""
    feeds = [{"x": g.random(batch, channels, *image)} for batch, image in ((1, (14, 14)), (3, (5, 19)))]
    module = assert_matches_onnxruntime(g.model(*outputs), *feeds, **options)
    return {layer.name: layer for layer in module.layers}, [kernel.symbol for kernel in module.time_kernels(feeds[0])]


def pruned(g, x, inputs, outputs, size, dead=(), unread=(), bias=None, **attributes):
    weight = filters(g, outputs, inputs // attributes.get("group", 1), size, size, sparsity=0)
    weight[list(dead)] = 0
    weight[:, list(unread)] = 0
    bias = g.random(outputs) if bias is None else np.float32(bias)
    return g.op("Conv", x, weight, bias, pads=[size // 2] * 4, **attributes)


def test_a_residual_block_is_one_kernel_for_each_convolution():
    g, x = image_graph(32)
    y = g.op("Relu", batch_norm(g, conv(g, x, 32, 48, 3, name="first"), 48))
    y = g.op("Relu", g.op("Add", batch_norm(g, conv(g, y, 48, 32, name="second"), 32), x))
    layers, kernels = check(g, y, channels=32)
    assert layers["second"].fused == ("bias", "batch_norm", "residual", "relu")
    assert [layer.format for layer in layers.values()] == ["csf", "csf"]
    assert len(kernels) == 2
    assert len(check(g, y, channels=32, fuse=False)[1]) > 2


def test_batch_norm_does_not_change_a_shared_weight():
    g, x = image_graph(8)
    weight = g.constant(filters(g, 8, 8, 3, 3))
    check(g, *(batch_norm(g, g.op("Conv", x, weight), 8) for _ in range(2)), g.op("Conv", x, weight), channels=8)


@pytest.mark.parametrize("asked", ["dense", "csf", "csr", "sell", "bsr", "bsr4x1"])
def test_a_format_can_be_asked_for(asked):
    g, x = image_graph(8)
    layers, _ = check(g, conv(g, x, 8, 10, 3, name="layer"), channels=8, format=asked)
    assert layers["layer"].format.startswith(asked)


def test_the_format_follows_the_pattern():
    g, x = image_graph(64)
    blocks = np.repeat(filters(g, 16, 64, 3, 3) != 0, 4, axis=0) * g.random(64, 64, 3, 3, scale=0.1)
    outputs = conv(g, x, 64, 64, sparsity=0, name="full"), g.op("Conv", x, blocks, name="blocks")
    layers, _ = check(g, *outputs, channels=64)
    assert (layers["full"].format, layers["blocks"].format[:3]) == ("dense", "bsr")


@pytest.mark.parametrize(("weights", "sparsity"), [("fp16", 0.9), ("bf16", 0.0), ("int8", 0.9)])
def test_narrow_weights_are_smaller(weights, sparsity):
    g, x = image_graph(32)
    y = conv(g, x, 32, 32, 3, sparsity, name="layer")
    whole, narrow = (check(g, y, channels=32, weights=own, tolerance=2e-2)[0]["layer"] for own in (None, weights))
    assert narrow.bytes < 0.8 * whole.bytes


def test_a_zero_weight_does_not_spread_a_nan():
    g, x = image_graph(16)
    weight = filters(g, 9, 16, 3, 3)
    module = sparsec.compile(g.model(g.op("Relu", g.op("Conv", x, weight))), format="csf", verify=False)
    pixels = g.random(1, 16, 9, 9)
    pixels[0, 5] = np.nan
    spoiled = np.isnan(module.run(None, {"x": pixels})[0][0]).any(axis=(1, 2))
    assert list(spoiled) == list(weight[:, 5].any(axis=(1, 2)))


def test_constant_and_unread_channels_are_removed():
    g, x = image_graph(4)
    # Channels 0 and 1 become zero, 2 to 4 other constants, of which one must stay, and 7 is never read.
    y = g.op("Relu", pruned(g, x, 4, 10, 3, dead=range(5), bias=[-1, 0, 1, 2, 3, 0, 0, 0, 0, 0], name="first"))
    y = g.op("MaxPool", y, kernel_shape=[3, 3], pads=[1] * 4)
    layers, _ = check(g, pruned(g, y, 10, 6, 3, unread=[7], name="second"), channels=4)
    assert "5 of 10 filters were removed" in layers["first"].reason
    assert "5 of 10 input channels were removed" in layers["second"].reason
    assert layers["first"].sparsity == 0.5


def test_removal_passes_through_depthwise_layers_and_residuals():
    g, x = image_graph(4)
    trunk = pruned(g, x, 4, 8, 1, dead=[0, 1, 2], bias=[0] * 8, name="stem")
    wide = g.op("Clip", pruned(g, trunk, 8, 12, 1, dead=range(6), bias=[-1] * 4 + [1] * 8, name="expand"), 0.0, 6.0)
    wide = pruned(g, wide, 12, 12, 3, group=12, name="depthwise")
    trunk = g.op("Add", pruned(g, wide, 12, 8, 1, dead=[1, 2, 3], bias=[0] * 8, name="project"), trunk)
    layers, _ = check(g, pruned(g, trunk, 8, 5, 3), channels=4)
    assert "2 of 8 filters" in layers["stem"].reason and "2 of 8 filters" in layers["project"].reason
    # At the border, padding makes the depthwise layer's result vary unless its input is zero.
    assert "3 of 12 filters" in layers["expand"].reason and "3 of 12 filters" in layers["depthwise"].reason


def test_channels_that_something_else_reads_stay():
    g, x = image_graph(4)
    y = pruned(g, x, 4, 12, 3, dead=range(0, 12, 2), unread=[1], name="first")
    layers, _ = check(g, y, pruned(g, y, 12, 3, 1), channels=4)
    assert "removed" not in layers["first"].reason


def test_a_layer_of_zeros_keeps_one_channel():
    g, x = image_graph(4)
    check(g, pruned(g, pruned(g, x, 4, 6, 3, dead=range(6), bias=[0] * 6), 6, 3, 3), channels=4)


def test_a_pad_node_joins_the_convolution():
    g, x = image_graph(4)
    y = conv(g, g.op("Pad", x, [0, 0, 0, 2, 0, 0, 1, 3]), 4, 4, 3, group=4, strides=[2, 2])
    assert len(check(g, y, channels=4)[1]) == 1
    check(g, conv(g, g.op("Pad", x, [1, 1, 0, 2, 0, 0, 1, 3]), 5, 4, 3), channels=4)  # not only the image is padded


def test_squeeze_and_excite_runs_as_linear_layers():
    g, x = image_graph(16)
    squeezed = g.op("Relu", conv(g, g.op("GlobalAveragePool", x), 16, 8, sparsity=0, name="squeeze"))
    scaled = g.op("Mul", x, g.op("HardSigmoid", conv(g, squeezed, 8, 16, sparsity=0)))
    layers, kernels = check(g, g.op("Concat", scaled, x, axis=1), channels=16)
    assert layers["squeeze"].fused == ("bias", "relu")
    assert not any("convolution" in kernel for kernel in kernels)


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
def test_a_pool_of_the_whole_image_is_a_reduction(kind):
    g = Graph()
    model = g.model(g.op(kind, g.input("x", ["batch", 3, 7, 5]), kernel_shape=[7, 5]))
    feed = {"x": g.random(2, 3, 7, 5)}
    assert assert_matches_onnxruntime(model, feed).time_kernels(feed)[0].symbol.startswith("row_")


@pytest.mark.parametrize("arch", ["aarch64", "x86-64-v2"])
def test_processors_without_masked_loads(arch):
    g, x = image_graph(3)
    y = g.op("MaxPool", g.op("Relu", conv(g, x, 3, 16, 3, 0, strides=[2, 2])), kernel_shape=[3, 3], pads=[1] * 4)
    model = g.model(conv(g, conv(g, conv(g, y, 16, 16, 3), 16, 16, 3, 0, group=16), 16, 8))
    feed = {"x": g.random(2, 3, 13, 21)}
    ((got,),) = run_emulated(sparsec.compile(model, arch=arch, verify=False), feed)
    np.testing.assert_allclose(got, onnxruntime_outputs(model, feed)[0], atol=1e-4)


def test_an_empty_batch():
    g, x = image_graph(4)
    y = g.op("MaxPool", conv(g, conv(g, x, 4, 4, 3), 4, 4, 3, group=4), kernel_shape=[2, 2])
    assert sparsec.compile(g.model(y), verify=False).run(None, {"x": g.random(0, 4, 6, 6)})[0].shape == (0, 4, 5, 5)


def test_a_nan_weight_on_a_dead_channel_is_kept():
    g, x = image_graph(4)
    weight = filters(g, 4, 8, 1, 1, sparsity=0)
    weight[2, 3] = np.nan
    y = g.op("Conv", g.op("Relu", pruned(g, x, 4, 8, 3, dead=[3], bias=np.zeros(8))), weight)
    feed = {"x": g.random(1, 4, 6, 6)}
    (result,) = assert_matches_onnxruntime(g.model(y), feed).run(None, feed)
    assert np.isnan(result[0]).all(axis=(1, 2)).tolist() == [False, False, True, False]
