"""Operators that the importer writes as formulas and loops, on the emulator."""

import numpy as np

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
