import numpy as np
import pytest

import sparsec
from tests.graphs import Graph, assert_matches_onnxruntime


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_padding_rows_shorter_and_longer_than_a_chunk(mode):
    g = Graph()
    y = g.op("Pad", g.input("x", ["rows", "columns"]), [1, 3, 2, 2], 1.5, mode=mode)
    feeds = [{"x": g.random(3, columns)} for columns in (4, 2044, 2045, 2046, 5000)]
    assert_matches_onnxruntime(g.model(y), *feeds, tolerance=0)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_padding_that_is_wider_than_its_axis(mode):
    g = Graph()
    module = sparsec.compile(
        g.model(g.op("Pad", g.input("x", ["rows", "columns"]), [4, 7, 0, 9], mode=mode)), verify=False
    )
    for x in (g.random(1, 1), g.random(2, 3), g.random(5, 20)):
        np.testing.assert_array_equal(module.run(None, {"x": x})[0], np.pad(x, [(4, 0), (7, 9)], mode))


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_an_empty_axis_is_refused_only_when_it_is_padded(mode):
    g = Graph()
    y = g.op("Pad", g.input("x", ["rows", "columns"]), g.input("pads", [4], "int64"), mode=mode)
    module = sparsec.compile(g.model(y), verify=False)
    assert module.run(None, {"x": g.random(0, 3), "pads": np.array([0, 1, 0, 2])})[0].shape == (0, 6)
    assert module.run(None, {"x": g.random(3, 0), "pads": np.array([1, 0, 2, 0])})[0].shape == (6, 0)
    with pytest.raises(sparsec.InputError, match="something to repeat"):
        module.run(None, {"x": g.random(0, 3), "pads": np.array([0, 0, 1, 0])})


def test_tiles_by_counts_that_are_inputs():
    g = Graph()
    y = g.op("Tile", g.input("x", ["rows", 3]), g.input("counts", [2], "int64"))
    feeds = [{"x": g.random(rows, 3), "counts": np.array(n)} for rows, n in ((2, [3, 2]), (1, [1, 1]), (2, [0, 4]))]
    assert_matches_onnxruntime(g.model(y), *feeds, tolerance=0)
