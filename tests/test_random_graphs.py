import pytest

from tests.methods import FAMILIES
from tests.random_graphs import FORMATS, check

SEEDS = {FAMILIES.get(name, name): seed for seed, name in enumerate(FORMATS)}


@pytest.mark.parametrize("family", SEEDS)
def test_a_random_model_matches_onnxruntime(family):
    check(SEEDS[family])
