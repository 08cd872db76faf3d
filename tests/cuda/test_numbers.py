"""How many bits survive tensor cores that truncate as they add."""

import numpy as np
import pytest

import sparsec
from benchmarks.gpu.device.cases import Packed
from benchmarks.gpu.trials import build_trial
from sparsec.formats.cuda import Fragments
from sparsec.hardware import Gpu
from sparsec.schedules.cuda.layer import schedules_for
from tests.graphs import Graph


def bits_kept(got, right):
    return -np.log2(np.linalg.norm(got - right) / np.linalg.norm(right))


def product(stored, weight, x):
    module = build_trial(schedules_for(stored)[-1:], *weight.shape, Gpu("sm_90"))
    return module.run(None, Packed(stored, weight).feed(x, 0))[0]


@pytest.mark.parametrize("inputs", [768, 4096, 16384])
def test_fp32_keeps_20_bits_on_long_rows(emulator, inputs):
    """Half of the rows and half of the tokens have one sign."""
    weight, x = (np.random.default_rng(rows).standard_normal((rows, inputs), np.float32) for rows in (16, 8))
    weight[8:], x[4:] = np.abs(weight[8:]), np.abs(x[4:])
    got, right = product(Fragments(), weight, x), x.astype(np.float64) @ weight.T.astype(np.float64)
    assert bits_kept(got[:4, :8], right[:4, :8]) > 20
    assert bits_kept(got[4:, 8:], right[4:, 8:]) > 20


def test_attention_keeps_20_bits_over_many_keys(emulator):
    g = Graph(opset=23)
    feed = {"q": g.random(1, 1, 16, 8) / 4, "k": g.random(1, 1, 2048, 8), "v": np.abs(g.random(1, 1, 2048, 8))}
    model = g.model(g.op("Attention", *(g.input(name, array.shape) for name, array in feed.items()), scale=1.0))
    q, k, v = (array[0, 0].astype(np.float64) for array in feed.values())
    weights = np.exp(q @ k.T)
    got = sparsec.compile(model, "cuda", verify=False).run(None, feed)[0]
    assert bits_kept(got[0, 0], weights @ v / weights.sum(axis=1, keepdims=True)) > 20


def test_the_emulator_truncates_as_a_tensor_core_does(emulator):
    """1 + 62 terms of 2⁻²⁵ - 1, whose exact value fp16 can hold."""
    weight, x = np.full((1, 64), 2**-13, np.float32), np.full((1, 64), 2**-12, np.float16)
    weight[0, 0] = x[0, 0] = weight[0, -1] = 1
    x[0, -1] = -1
    assert product(Fragments(half=True), weight, x) == 0
