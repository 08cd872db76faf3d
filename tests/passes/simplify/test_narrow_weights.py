import ml_dtypes
import numpy as np
import pytest

import sparsec
from sparsec.errors import SparsecWarning
from tests.graphs import Graph
from tests.images import conv

TYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}


def narrowed(weight, kind):
    if kind in TYPES:
        return weight.astype(TYPES[kind]).astype(np.float32)
    steps = np.abs(weight).max(axis=0).clip(1e-30) / 127
    return np.rint(weight / steps) * steps


def weight_bytes(module, folder):
    module.save(folder / "m")
    return (folder / "m/weights.bin").stat().st_size


@pytest.mark.parametrize("kind", ["fp16", "bf16", "int8"])
@pytest.mark.parametrize("tokens", [1, 64])
def test_the_answer_is_that_of_the_rounded_weights_and_the_module_shrinks(kind, tokens, tmp_path):
    g = Graph()
    x, weights = g.input("x", (tokens, 300)), [g.weight(300, 256, sparsity) for sparsity in (0, 0.9)]
    model = g.model(g.op("MatMul", x, weights[0]), g.op("MatMul", x, weights[1], name="sparse"))
    module = sparsec.compile(model, weights=kind, layer_formats={"sparse": "sell"}, verify=False)
    values = g.random(tokens, 300)
    for got, weight in zip(module.run(None, {"x": values}), weights, strict=True):
        np.testing.assert_allclose(got, values @ narrowed(weight, kind), atol=2e-5)
    assert weight_bytes(module, tmp_path) < (0.4 if kind == "int8" else 0.65) * weights[0].nbytes
    assert all(f"narrowed to {kind}, with an error of" in layer.reason for layer in module.layers)


def test_it_is_off_by_default_and_reports_its_error():
    g = Graph()
    model = g.model(g.linear(g.input("x", (1, 64)), 64, 64))
    assert "narrowed" not in sparsec.compile(model).layers[0].reason
    with pytest.warns(SparsecWarning, match=r"changes the outputs by up to 0\.00\d"):
        sparsec.compile(model, weights="int8")


def test_a_weight_beyond_the_type_stays_as_it_is():
    g = Graph()
    model = g.model(g.op("MatMul", g.input("x", (1, 4)), np.full((4, 4), 1e6, np.float32)))
    module = sparsec.compile(model, weights="fp16", verify=False)
    assert module.run(None, {"x": np.ones((1, 4), np.float32)})[0].tolist() == [[4e6] * 4]
    assert "not narrowed" in module.layers[0].reason


@pytest.mark.parametrize("kind", TYPES)
def test_a_half_precision_file_stays_narrow_and_sums_in_fp32(kind, tmp_path):
    """A half-precision sum of 4096 ones would stop at 2048, or at 256."""
    g, dtype = Graph(), TYPES[kind]
    table, weight = np.ones((100, 4096), dtype), np.ones((4096, 64), dtype)
    y = g.op("Cast", g.op("MatMul", g.op("Gather", table, g.input("ids", (2,), "int64")), weight), to=1)
    module = sparsec.compile(g.model(y), verify=False)
    assert (module.run(None, {"ids": np.array([0, 99])})[0] == 4096).all()
    assert weight_bytes(module, tmp_path) < 1.05 * (table.nbytes + weight.nbytes)


@pytest.mark.parametrize("kind", ["fp16", "int8"])
def test_tables_and_convolutions_are_narrowed_too(kind, tmp_path):
    g = Graph()
    image = g.op("Reshape", g.op("Gather", g.random(500, 128), g.input("ids", (16,), "int64")), [1, 128, 4, 4])
    with pytest.warns(SparsecWarning, match=r"changes the outputs by up to 0\.0"):
        module = sparsec.compile(g.model(conv(g, image, 128, 64, 3, sparsity=0)), weights=kind)
    assert weight_bytes(module, tmp_path) < (0.35 if kind == "int8" else 0.6) * 4 * (500 * 128 + 128 * 64 * 9)


def test_half_precision_between_other_types_is_verified_as_such():
    """No input, output or Cast to fp16 tells that the model computes in it."""
    g = Graph()
    rows = g.op("Gather", g.random(50, 64).astype(np.float16), g.input("ids", (9,), "int64"))
    shifted = g.op("Add", g.op("MatMul", rows, g.weight(64, 64).astype(np.float16)), np.float16(30))
    y = g.op("Sub", g.op("Reshape", shifted, [-1]), np.float16(30))
    assert len(sparsec.compile(g.model(g.op("Cast", y, to=1))).layers) == 1
