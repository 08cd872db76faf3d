from dataclasses import replace

import numpy as np
import pytest

from sparsec.tools.compression.export import exported
from sparsec.tools.compression.rounding import rounded
from sparsec.tools.pruning.grids import weight_steps
from sparsec.tools.pruning.writing import whole_model
from tests.compressible import convolutional, network_of, pictures, relative_error, texts, transformer
from tests.graphs import onnxruntime_outputs


@pytest.mark.parametrize(("model", "data"), [(transformer, texts), (convolutional, pictures)])
def test_rounding_beats_the_nearest_levels_and_keeps_zeros(model, data):
    dense, unseen = network_of(model()), data(64, 1)
    weights = {name: dense.source.constants[name] for name in (site.weight.view.tensor for site in dense.sites)}
    pruned = dense.with_tensors({name: w * (np.abs(w) > np.quantile(np.abs(w), 0.3)) for name, w in weights.items()})
    fitted = rounded(pruned, pruned.sites, [data(128)], lambda: None)
    (theirs,) = onnxruntime_outputs(whole_model(pruned.source), unseen)
    ours, nearest = (
        relative_error(onnxruntime_outputs(whole_model(exported(each)), unseen)[0], theirs)
        for each in (fitted, replace(pruned, grids=fitted.grids))
    )
    assert ours < nearest
    for site, grid in fitted.grids.items():
        matrix = site.weight.matrix(fitted.source)
        assert not matrix[site.weight.matrix(pruned.source) == 0].any()
        matrix = matrix * grid.columns(matrix.shape[1])
        levels = matrix / weight_steps(matrix)[:, None]
        np.testing.assert_allclose(levels, np.rint(levels), atol=1e-3)
