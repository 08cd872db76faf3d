"""The rarer operators and kinds of model, on the emulator."""

import numpy as np
import pytest
from onnx import helper

import sparsec
from tests.cuda.test_models import check
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.passes import test_stacks


def test_transforms_sampling_sorting_and_determinants(emulator):
    g = Graph(opset=19)
    x = g.input("x", ["n", 2, 4, 4])
    signal = g.op("Reshape", x, [1, -1, 1])
    outputs = [
        g.op("STFT", signal, 5, g.random(12)),
        g.op("DFT", signal),
        g.op("RoiAlign", x, np.float32([[0, 0.5, 3, 4]]), [0], output_height=2),
        g.op("DeformConv", x, g.random(3, 2, 1, 1), x),
        g.op("Unique", g.op("Sign", g.op("Reshape", x, [-1, 2])), axis=0, sorted=0),
        g.op("Det", x),
        g.op("InstanceNormalization", x, g.random(2), g.random(2)),
        g.op("Gelu", x, domain="com.microsoft"),
        g.op("Pad", x, [0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"),
        g.op("Resize", signal, "", "", [1, 19, 1], coordinate_transformation_mode="half_pixel_symmetric"),
    ]
    assert_matches_onnxruntime(
        g.model(*outputs), {"x": g.random(2, 2, 4, 4)}, target="cuda", arch="sm_80", tolerance=3e-3
    )


def test_general_programs_and_random_numbers(emulator):
    g = Graph()
    x, gain = g.input("x", ["rows", 8]), g.constant(g.random(8))
    y = g.op("Squeeze", g.op("Mul", g.op("Add", x, g.input("other", ["rows", 8])), gain))
    model = g.model(y, g.op("RandomNormalLike", x, seed=1.0))
    model.graph.input.append(helper.make_tensor_value_info(gain, 1, [8]))
    on_gpu, on_cpu = (sparsec.compile(model, verify=False, **how) for how in ({"target": "cuda", "arch": "sm_80"}, {}))
    for rows, others, more in [*[(3, 3, {})] * 3, (3, 1, {}), (1, 1, {}), (1, 3, {gain: g.random(8)})]:
        feeds = {"x": g.random(rows, 8), "other": g.random(others, 8), **more}
        for got, right in zip(on_gpu.run(None, feeds), on_cpu.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, right, atol=1e-5, strict=True)


def test_sizes_are_broadcast_at_run_time_also_on_device_tensors(emulator):
    g = Graph()
    model = g.model(g.op("Add", g.linear(g.input("x", ["batch", 16]), 16, 8), g.input("extra", ["batch", 8])))
    feeds = [{"x": g.random(n, 16), "extra": g.random(m, 8)} for n, m in ((5, 5), (5, 1), (1, 5))]
    module = check(model, *feeds)
    resident = module.run(None, {name: emulator.tensor(array) for name, array in feeds[2].items()})
    np.testing.assert_array_equal(resident[0], module.run(None, feeds[2])[0])
    with pytest.raises(sparsec.InputError, match="needs"):
        module.run(None, {"x": g.random(2, 16), "extra": g.random(3, 8)})


@pytest.mark.parametrize("format", ["dense", "csr"])
def test_volumes_transposed_convolutions_and_large_pools(emulator, format):
    g = Graph()
    x = g.op("Conv", g.input("x", [1, 2, 3, 4, "w"]), g.random(4, 2, 2, 3, 2), dilations=[1, 1, 3], pads=[1] * 6)
    y = g.op("ConvTranspose", x, g.random(4, 3, 2, 2, 3), g.random(3), strides=[2, 1, 2], pads=[0, 1, 0, 1, 0, 1])
    model = g.model(y, g.op("AveragePool", y, kernel_shape=[7, 3, 5]))
    module = check(model, {"x": g.random(1, 2, 3, 4, 5)}, format=format)
    assert [layer.format for layer in module.layers] == [format] * 2


@pytest.mark.parametrize(("write", "routed"), [(test_stacks.gathered, True), (test_stacks.batched, False)])
def test_stacked_experts_are_sparse_layers(emulator, write, routed):
    module = check(test_stacks.mixture(write), *test_stacks.feeds(1, 9), format="csr")
    experts = [(layer.format, "routed" in layer.reason) for layer in module.layers if "expert" in layer.name]
    assert experts == [("csr", routed)] * 2 * test_stacks.EXPERTS
