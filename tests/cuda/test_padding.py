"""Skipped padding on the emulator."""

import numpy as np
import pytest

import sparsec
from tests.cuda.test_models import check
from tests.graphs import Graph, onnxruntime_outputs
from tests.networks import padding_mask
from tests.passes.lower.test_padding import POOLINGS, all_padding, batch, biased, causal, encoded


def pooled(pooling, additive):
    g = Graph()
    return g.model(POOLINGS[pooling](g, *encoded(g, additive)))


@pytest.mark.parametrize(("pooling", "additive"), [("first", causal), ("mean", biased)])
def test_skipping_changes_no_answer(emulator, pooling, additive):
    assert check(pooled(pooling, additive), batch(5), batch(35, 5), all_padding(), skip_padding=True).padding.skipped


def test_hidden_tokens_give_zeros_and_are_never_computed(emulator):
    g = Graph()
    model, feed = g.model(encoded(g)[0]), batch(18, 4)
    module = sparsec.compile(model, "cuda", verify=False, skip_padding=True, precision=16)
    right = onnxruntime_outputs(model, feed)[0] * feed["mask"][..., None]
    np.testing.assert_allclose(module.run(None, feed)[0], right, rtol=0, atol=4e-3 * np.abs(right).max())
    feed["ids"][feed["mask"] == 0] = 10**6  # no table has such a row
    assert not module.run(None, feed)[0][feed["mask"] == 0].any()


def test_it_must_be_asked_for(emulator):
    padding = check(pooled("first", padding_mask), batch(5)).padding
    assert not padding.skipped and "skip_padding=True" in padding.reason
