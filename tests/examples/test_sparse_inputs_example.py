import numpy as np
import pytest
import scipy.sparse

from examples.sparse_inputs import EXAMPLES, run
from tests.graphs import onnxruntime_outputs


@pytest.mark.parametrize("example", EXAMPLES)
def test_it_gives_what_onnxruntime_gives_on_the_dense_input(example):
    model, feed = example()
    dense = {name: x.toarray().astype(np.float32) if scipy.sparse.issparse(x) else x for name, x in feed.items()}
    np.testing.assert_allclose(run(model, feed), onnxruntime_outputs(model, dense)[0], atol=1e-5)
