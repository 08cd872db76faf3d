import numpy as np

from tests.graphs import Graph, assert_matches_onnxruntime


def test_entries_and_slices_sorted_or_as_they_come():
    g = Graph()
    x = g.input("x", ["rows", "columns"])
    outputs = []
    for settings in ({}, {"sorted": 0}, {"axis": 0}, {"axis": -1, "sorted": 0}):
        values, *places = g.op("Unique", x, outputs=4, **settings)
        outputs += [values, *((name, "int64") for name in places)]
    feeds = [{"x": g.rng.integers(-1, 2, shape).astype(np.float32)} for shape in ((1, 1), (30, 2), (2, 30))]
    assert_matches_onnxruntime(g.model(*outputs), *feeds)
