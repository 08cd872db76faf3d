import numpy as np
import pytest

from sparsec.tools.pruning.ordering import block_order, in_order
from sparsec.tools.pruning.patterns import Rule, choose_zeros

RULE = Rule("block", 0.5, (1, 4))


def blocky(taps, channels):
    random = np.random.default_rng(0)
    kept = ~choose_zeros([random.random((40, taps * channels))], RULE)[0]
    return kept * random.uniform(1, 2, kept.shape)


@pytest.mark.parametrize("taps", [1, 9])
def test_shuffled_blocks_are_found_again(taps):
    scores = blocky(taps, 32).reshape(40, taps, 32)[..., np.random.default_rng(1).permutation(32)].reshape(40, -1)
    rule = in_order(RULE, block_order(scores, taps, RULE), taps)
    assert scores[choose_zeros([scores], RULE)[0]].any()
    np.testing.assert_array_equal(choose_zeros([scores], rule)[0], scores == 0)


def test_an_order_that_loses_nothing_stays():
    np.testing.assert_array_equal(block_order(blocky(1, 32), 1, RULE), np.arange(32))


@pytest.mark.parametrize("channels", [1, 3, 7])
def test_every_channel_has_a_place(channels):
    assert sorted(block_order(np.random.default_rng(0).random((8, channels)), 1, RULE)) == list(range(channels))
