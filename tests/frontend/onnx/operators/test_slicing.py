import pytest

from tests.graphs import Graph, assert_matches_onnxruntime


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_padding_rows_shorter_and_longer_than_a_chunk(mode):
    g = Graph()
    y = g.op("Pad", g.input("x", ["rows", "columns"]), [1, 3, 2, 2], 1.5, mode=mode)
    feeds = [{"x": g.random(3, columns)} for columns in (4, 2044, 2045, 2046, 5000)]
    assert_matches_onnxruntime(g.model(y), *feeds, tolerance=0)
