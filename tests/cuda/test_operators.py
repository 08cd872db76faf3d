"""Operators that the importer writes as formulas and loops, on the emulator."""

import numpy as np
from onnx import helper

import sparsec
from tests.graphs import Graph, assert_matches_onnxruntime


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
