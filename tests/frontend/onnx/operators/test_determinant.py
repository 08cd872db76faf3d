import numpy as np

import sparsec
from tests.graphs import Graph


def test_any_size_with_exchanges_and_singular_matrices():
    g = Graph()
    module = sparsec.compile(g.model(g.op("Det", g.input("x", ["batch", "n", "n"]))), verify=False)
    special = np.float32([np.eye(3)[[1, 0, 2]], np.eye(3)[[1, 2, 0]], np.zeros((3, 3)), np.ones((3, 3))])
    for matrices in (special, *(g.random(5, side, side) for side in (0, 1, 2, 3, 8, 9, 17))):
        np.testing.assert_allclose(module.run(None, {"x": matrices})[0], np.linalg.det(matrices), rtol=2e-4)


def test_doubles_and_a_nan_that_stays_in_its_matrix():
    g = Graph()
    module = sparsec.compile(g.model((g.op("Det", g.input("x", [3, 40, 40], "float64")), "float64")), verify=False)
    matrices = g.rng.standard_normal((3, 40, 40))
    expected = np.linalg.det(matrices)
    matrices[1, 30, 2] = expected[1] = np.nan
    np.testing.assert_allclose(module.run(None, {"x": matrices})[0], expected, rtol=1e-10)
