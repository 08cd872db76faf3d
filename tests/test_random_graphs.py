import pytest

from sparsec.offers import family_of
from tests.random_graphs import FORMATS, check

SEEDS = {family_of(name): seed for seed, name in enumerate(FORMATS)}


@pytest.mark.parametrize("family", SEEDS)
def test_a_random_model_matches_onnxruntime(family):
    check(SEEDS[family])
