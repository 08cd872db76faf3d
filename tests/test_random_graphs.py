import pytest

from tests.random_graphs import FORMATS, check


@pytest.mark.parametrize("seed", range(len(FORMATS)), ids=FORMATS)
def test_a_random_model_matches_onnxruntime(seed):
    check(seed)
