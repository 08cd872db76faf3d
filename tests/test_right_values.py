"""Answers that are known without onnxruntime, in every format."""

import numpy as np
import pytest

import sparsec
from tests import methods
from tests.graphs import Graph

FAMILIES = sorted(set(methods.FAMILIES.values()))


def run(model, x, **options):
    return sparsec.compile(model, verify=False, **options).run(None, {"x": x})


def two_of_four(g, inputs, outputs):
    """A pruned weight that every format can hold. Its first and last outputs have no weights at all."""
    weight = g.weight(inputs, outputs, 0) * ((np.arange(inputs)[:, None] + np.arange(outputs)) % 4 < 2)
    weight[:, [0, -1]] = 0
    return weight


@pytest.mark.filterwarnings("ignore::sparsec.errors.SparsecWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_odd_sizes_empty_rows_and_a_weight_of_zeros(family):
    g = Graph()
    weights = [two_of_four(g, 65, 33), two_of_four(g, 147, 64), np.zeros((65, 33), np.float32)]
    biases = [g.random(weight.shape[1]) for weight in weights]
    names = [g.input(f"x{number}", ["batch", len(weight)]) for number, weight in enumerate(weights)]
    outputs = [
        g.op("Relu", g.op("Add", g.op("MatMul", *layer[:2]), layer[2]))
        for layer in zip(names, weights, biases, strict=True)
    ]
    module = sparsec.compile(g.model(*outputs), format=family, verify=False)
    assert [methods.FAMILIES[layer.format] for layer in module.layers[:2]] == [family] * 2
    for batch in (1, 7, 17, 49):
        inputs = [g.random(batch, len(weight)) for weight in weights]
        results = module.run(None, dict(zip(names, inputs, strict=True)))
        for got, x, weight, bias in zip(results, inputs, weights, biases, strict=True):
            np.testing.assert_allclose(got, np.maximum(x.astype(float) @ weight + bias, 0), atol=1e-5)
            assert (got[:, [0, -1]] == np.maximum(bias[[0, -1]], 0)).all()


def test_one_weight_before_two_batch_norms():
    g = Graph()
    x, weight = g.input("x", [1, 2]), g.constant([[1.0, 0, 2, 0], [0, 3, 0, 4]])
    outputs = [
        g.op("BatchNormalization", g.op("MatMul", x, weight), *np.float32(factors)[:, None].repeat(4, 1), epsilon=0.0)
        for factors in ([2, 1, 0, 1], [-3, 0, 2, 4])  # scale, shift, mean, variance
    ]
    first, second = run(g.model(*outputs), [[1, 10]])
    assert (first.tolist(), second.tolist()) == ([[3, 61, 5, 81]], [[1.5, -42, 0, -57]])


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("rows", [1, 70])
def test_both_gelus_and_layer_norm_of_difficult_rows(fuse, rows):
    g = Graph()
    x, identity, shift = g.input("x", [rows, 64]), np.eye(64, dtype=np.float32), g.random(64)
    outputs = [g.op("Gelu", g.op("MatMul", x, identity), approximate=form) for form in ("none", "tanh")]
    outputs.append(g.op("LayerNormalization", g.op("MatMul", x, identity), np.ones(64, np.float32), shift))
    module = sparsec.compile(g.model(*outputs), fuse=fuse, verify=False)

    exact, curved, _ = module.run(None, {"x": -np.ones((rows, 64))})
    np.testing.assert_allclose(exact, -0.158655, atol=1e-6)
    np.testing.assert_allclose(curved, -0.158808, atol=1e-6)
    assert (module.run(None, {"x": np.zeros((rows, 64))})[2] == shift).all()
    far = 1449 + g.random(rows, 64, scale=0.5)
    centred = far - far.mean(1, keepdims=True, dtype=float)
    right = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) + shift
    np.testing.assert_allclose(module.run(None, {"x": far})[2], right, atol=2e-3)
