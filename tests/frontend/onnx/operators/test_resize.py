import itertools

import numpy as np
import onnxruntime
import pytest

import sparsec
from tests.graphs import Graph, assert_matches_onnxruntime

TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_every_transform_up_and_down(mode):
    g = Graph(opset=19)
    x = g.input("x", [1, 2, 10, 7])
    roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "floor"]
    outputs = []
    for transform, rounding in zip(TRANSFORMS, roundings, strict=True):
        settings = {"mode": mode, "coordinate_transformation_mode": transform, "nearest_mode": rounding}
        outputs.append(g.op("Resize", x, "", [1.0, 1.0, 0.7, 2.3], **settings))
        outputs.append(g.op("Resize", x, "", "", [1, 2, 30 if mode == "nearest" else 1, 14], **settings))
    assert_matches_onnxruntime(g.model(*outputs), {"x": g.random(1, 2, 10, 7)})


def test_a_dynamic_image_to_a_multiple_and_to_another_images_size():
    g = Graph(opset=19)
    x, like = g.input("x", ["n", 2, "h", "w"]), g.input("like", ["n", 2, "height", "width"])
    outputs = [
        g.op("Resize", x, "", [1.0, 1.0, 2.0, 2.0], coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
        g.op("Add", g.op("Resize", x, "", "", g.op("Shape", like), mode="linear"), like),
        g.op("Resize", x, "", [0.6], axes=[3], mode="linear", antialias=1),
    ]
    feeds = [
        {"x": g.random(2, 2, *old), "like": g.random(2, 2, *new)} for old, new in (((3, 5), (7, 9)), ((8, 9), (8, 2)))
    ]
    assert_matches_onnxruntime(g.model(*outputs), *feeds)


@pytest.mark.parametrize(("kind", "opset", "scale"), [("Upsample", 9, 2.5), ("Resize", 10, 0.6)])
def test_older_opsets(kind, opset, scale):
    g = Graph(opset=opset)
    x = g.input("x", [1, 1, 5, 6])
    outputs = [g.op(kind, x, [1.0, 1.0, scale, scale], mode=mode) for mode in ("nearest", "linear")]
    assert_matches_onnxruntime(g.model(*outputs), {"x": g.random(1, 1, 5, 6)})


def test_a_grid_far_outside_the_image_reads_nothing_outside_it():
    g = Graph()
    x, grid = g.input("x", [1, 2, 3, 4]), g.input("grid", [1, 2, 2, 2])
    outputs = [g.op("GridSample", x, grid, padding_mode=padding) for padding in ("zeros", "border")]
    far = np.float32([0.3, -0.2, 1e6, -1e6, -3, 0.5, 1, 1]).reshape(1, 2, 2, 2)
    assert_matches_onnxruntime(g.model(*outputs), {"x": g.random(1, 2, 3, 4), "grid": far})


def ramp(length):
    return np.arange(length, dtype=np.float32).reshape(1, -1)


def every_nearest_mode(g, x, sizes):
    roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
    return [
        g.op("Resize", x, [0, 0.1, 1, 0.9], "", sizes, coordinate_transformation_mode=transform, nearest_mode=rounding)
        for transform in [*TRANSFORMS, "tf_half_pixel_for_nn", "tf_crop_and_resize"]
        for rounding in roundings
    ]


def test_nearest_takes_onnxruntimes_pixel_for_every_pair_of_sizes():
    g = Graph(opset=19)
    model = g.model(*every_nearest_mode(g, g.input("x", [1, "old"]), g.op("Shape", g.input("like", [1, "new"]))))
    module, session = sparsec.compile(model, verify=False), onnxruntime.InferenceSession(model.SerializeToString())
    for old, new in itertools.product(range(1, 65), repeat=2):
        feeds = {"x": ramp(old), "like": ramp(new)}
        np.testing.assert_array_equal(module.run(None, feeds), session.run(None, feeds), f"{old} to {new}")


@pytest.mark.parametrize(("old", "new"), [(14, 19), (20, 6), (2, 41), (9, 9)])
def test_ties_at_fixed_sizes(old, new):
    g = Graph(opset=19)
    outputs = every_nearest_mode(g, g.input("x", [1, old]), [1, new])
    assert_matches_onnxruntime(g.model(*outputs), {"x": ramp(old)}, tolerance=0)
