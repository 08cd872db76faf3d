from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats

import sparsec
from tests.frontend.onnx.operators.test_control import body
from tests.graphs import Graph

COUNT = 50_000
LOGITS = np.float32([[0, 1, -np.inf, 2, -np.inf]])


@pytest.fixture(scope="module")
def module():
    g = Graph()
    x = g.input("x", ["count"])
    outputs = [
        g.op("RandomNormalLike", x, mean=3.0, scale=2.0, seed=1.0),
        g.op("RandomUniform", shape=[COUNT], low=-1.0, high=4.0, seed=2.0),
        g.op("Bernoulli", x, seed=3.0),
        (g.op("Multinomial", LOGITS, sample_size=COUNT, seed=4.0), "int32"),
        g.op("RandomUniformLike", x),
        g.op("RandomUniformLike", x),
    ]
    return sparsec.compile(g.model(*outputs), verify=False)


def run(module):
    return module.run(None, {"x": np.full(COUNT, 0.3, np.float32)})


def test_each_has_its_distribution(module):
    normal, uniform, coins, classes, *_ = run(module.with_threads(1))
    assert scipy.stats.kstest(normal, scipy.stats.norm(3, 2).cdf).pvalue > 0.01
    assert scipy.stats.kstest(uniform, scipy.stats.uniform(-1, 5).cdf).pvalue > 0.01
    assert (set(coins), coins.mean()) == ({0, 1}, pytest.approx(0.3, abs=0.01))
    assert set(classes.flat) == {0, 1, 3}
    np.testing.assert_allclose(
        np.bincount(classes[0], minlength=5) / COUNT, scipy.special.softmax(LOGITS[0]), atol=0.01
    )


def test_neighbours_nodes_and_calls_are_unrelated(module):
    first, second = run(module), run(module)
    series = [first[0], np.roll(first[0], 1), first[1], first[4], first[5], second[0], second[1], second[4]]
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 0.03


def test_a_seed_gives_one_sequence_whatever_the_threads(module):
    def seeded(results):
        return b"".join(array.tobytes() for array in results[:4])

    alone, shared = module.with_threads(1), module.with_threads(2)
    in_turn = [run(alone) for _ in range(12)]
    at_once = [run(shared)]
    with ThreadPoolExecutor(4) as pool:
        at_once += pool.map(run, [shared] * 11)
    assert set(map(seeded, in_turn)) == set(map(seeded, at_once))
    assert len(set(map(seeded, at_once))) == 12
    assert not np.array_equal(in_turn[0][4], at_once[0][4])


def test_each_step_of_a_loop_draws_anew():
    g = Graph()
    steps = body(
        g, lambda _, going: [going, g.op("RandomNormal", shape=[2], seed=0.0)], number=([], "int64"), going=([], "bool")
    )
    (rows,) = sparsec.compile(g.model(g.op("Loop", 5, "", body=steps)), verify=False).run(None, {})
    assert len(set(rows.flat)) == 10
