import numpy as np
import pytest

import sparsec
from tests.graphs import Graph, assert_matches_onnxruntime


def test_regions_inside_outside_and_empty():
    g = Graph(opset=16)
    inputs = g.input("x", ["n", 3, "h", "w"]), g.input("rois", ["count", 4]), g.input("owners", ["count"], "int64")
    outputs = [
        g.op("RoiAlign", *inputs, output_height=2, output_width=3, spatial_scale=0.5, **settings)
        for settings in (
            {},
            {"mode": "max"},
            {"sampling_ratio": 2, "coordinate_transformation_mode": "output_half_pixel"},
        )
    ]
    rois = np.float32([[0, 0, 21, 17], [3.3, 2.1, 7.7, 12], [-9, -6, 5, 30], [4, 4, 4, 4], [40, 40, 50, 50]])
    feeds = [{"x": g.random(2, 3, 9, 11), "rois": rois[:n], "owners": np.arange(n) % 2} for n in (5, 0)]
    module = assert_matches_onnxruntime(g.model(*outputs), *feeds)
    with pytest.raises(sparsec.SparsecError, match="index 2 is out of range"):
        module.run(None, {**feeds[0], "owners": np.arange(5) % 3})


def test_a_deformable_convolution_is_a_sparse_layer():
    g = Graph(opset=19)
    x, offsets = g.input("x", ["n", 8, 7, 6]), g.input("offsets", ["n", 24, 4, 5])
    weight = g.weight(6, 24, 0.75).reshape(6, 4, 3, 2)
    settings = {"group": 2, "offset_group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    y = g.op("DeformConv", x, weight, offsets, g.random(6), g.input("mask", ["n", 12, 4, 5]), name="bent", **settings)
    feeds = {"x": g.random(2, 8, 7, 6), "offsets": g.random(2, 24, 4, 5, scale=2), "mask": g.random(2, 12, 4, 5)}
    (layer,) = assert_matches_onnxruntime(g.model(y), feeds).layers
    assert (layer.name, layer.sparsity) == ("bent", pytest.approx(np.mean(weight == 0)))
