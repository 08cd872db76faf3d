"""Attention in pairs of bfloat16. A processor without the instruction has it spelt out."""

import numpy as np
import pytest

import sparsec
from sparsec.hardware import CPUS
from sparsec.ops.attention import Attention, Heads
from sparsec.schedules.cpu.attention.pairs import multiplies_pairs
from tests.graphs import Graph, onnxruntime_outputs
from tests.networks import LOWEST, encoder, sentences

RNG = np.random.default_rng(0)


@pytest.fixture
def in_pairs(monkeypatch):
    monkeypatch.setenv("SPARSEC_CACHE_DIR", "")
    monkeypatch.setattr("sparsec.passes.lower.attention.multiplies_pairs", lambda *_: True)


@pytest.mark.usefixtures("in_pairs")
def test_runs_of_keys_start_and_end_anywhere():
    g, sizes = Graph(), {"q": 10, "k": 10, "v": 7}
    q, k, v = (g.input(name, [1, 2, "t" if name == "q" else "n", size]) for name, size in sizes.items())
    scores = g.op("Mul", g.op("MatMul", q, g.op("Transpose", k, perm=(0, 1, 3, 2))), 0.3)
    model = g.model(g.op("MatMul", g.op("Softmax", g.op("Add", scores, g.input("mask", ["t", "n"])), axis=-1), v))
    module = sparsec.compile(model, verify=False)
    for queries, keys in ((20, 1), (17, 15), (33, 16), (64, 48), (130, 201)):
        behind = np.arange(queries)[:, None] * keys // queries - np.arange(keys)
        feed = {name: RNG.standard_normal((1, 2, queries if name == "q" else keys, sizes[name]), "f") for name in sizes}
        for seen in (behind < keys, behind >= 0, (abs(behind) < 4) | (np.arange(keys) < 3)):
            feed["mask"] = np.where(seen, 0, LOWEST).astype(np.float32)
            (got,), (right,) = module.run(None, feed), onnxruntime_outputs(model, feed)
            assert 1e-4 < np.linalg.norm(got - right) / np.linalg.norm(right) < 5e-3
            np.testing.assert_allclose(got, right, atol=0.03)


@pytest.mark.usefixtures("in_pairs")
def test_a_packed_batch_on_panels():
    model, feed = encoder(layers=1), sentences(5, 37)
    (got,) = sparsec.compile(model, verify=False, skip_padding=True).run(None, feed)
    real = feed["mask"] == 1
    np.testing.assert_allclose(got[real], onnxruntime_outputs(model, feed)[0][real], atol=0.03)


@pytest.mark.parametrize(
    ("arch", "precision", "size", "expected"),
    [
        ("x86-64-v4-bf16", 16, 64, True),
        ("x86-64-v4-bf16", 8, 64, True),
        ("x86-64-v4-bf16", 32, 64, False),
        ("x86-64-v4-bf16", 16, 9, False),
        ("x86-64-v4-vnni", 16, 64, False),
    ],
)
def test_where_it_applies(arch, precision, size, expected):
    heads = Heads("heads", 2, size)
    assert multiplies_pairs(Attention(heads, heads, heads, 1.0, False), CPUS[arch], precision) == expected
