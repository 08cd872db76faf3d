import numpy as np

import sparsec
from tests.graphs import Graph


def test_softplus_keeps_its_digits_at_both_ends():
    g = Graph()
    module = sparsec.compile(g.model(g.op("Softplus", g.input("x", ["n"]))), verify=False)
    x = np.float32([*np.linspace(-80, 80, 4001), -np.inf, np.inf, np.nan])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(module.run(None, {"x": x})[0], np.logaddexp(0, x.astype(float)), rtol=1e-6)
