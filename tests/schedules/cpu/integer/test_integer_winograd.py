"""Winograd's method in whole numbers gives the very sums of the plain convolution."""

import numpy as np
import pytest

import sparsec
from sparsec.formats.convolution.integer_winograd import TRANSFORMS, IntegerWinograd
from sparsec.formats.dense_words import DenseWords
from sparsec.methods.cpu import integer_winograd
from sparsec.schedules.cpu.integer.winograd import Terms
from sparsec.sparsity.matrix import Matrix
from tests.modules import run_emulated
from tests.quantised_graphs import QuantisedGraph, assert_matches

DENSE = {"sparsity": 0}


def format_of(side):
    return IntegerWinograd(DenseWords(height=4, tile=16, word=Terms.word), side)


@pytest.fixture(params=TRANSFORMS)
def saving(request, monkeypatch):
    """Makes one form win, and gives what the reason then says."""
    side = request.param
    monkeypatch.setattr(integer_winograd.WinogradOfLevels, "_seconds", lambda _, __, own, ___: float(own.side != side))
    return {2: "saves 56%", 4: "saves 75%"}[side]


@pytest.mark.parametrize("side", TRANSFORMS)
def test_packing_loses_nothing(side):
    matrix = Matrix(np.random.default_rng(0).integers(-128, 128, (7, 19 * 9)))
    np.testing.assert_array_equal(format_of(side).unpack(format_of(side).pack(matrix), matrix.shape), matrix.dense())


def test_sums_are_exact_at_any_size(saving):
    """The last image and the first two filters make sums close to the largest that F(4x4) can hold."""
    g = QuantisedGraph()
    weight = g.levels(19, 113, 3, 3, **DENSE)
    weight[:2] = np.array([127, -128])[:, None, None, None]
    y = g.op("ConvInteger", g.input("x", ("n", 113, "h", "w"), "uint8"), weight, np.uint8(7), pads=[1, 2, 0, 1])
    module = sparsec.compile(g.model((y, "int32")), arch="x86-64-v3", threads=3, verify=False)
    assert saving in module.layers[0].reason
    images = [g.rng.integers(0, 256, (n, 113, h, w), np.uint8) for n, h, w in ((1, 2, 1), (2, 7, 8), (1, 70, 18))]
    for x in (*images, np.full((1, 113, 5, 5), 255, np.uint8)):
        padded = np.pad(x.astype(np.int64) - 7, ((0, 0), (0, 0), (1, 0), (2, 1)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
        np.testing.assert_array_equal(module.run(None, {"x": x})[0], np.einsum("nchwij,ocij->nohw", windows, weight))


def test_a_residual_block_in_bytes_with_avx2_and_with_ssse3(saving):
    g = QuantisedGraph()
    x = g.rounded(g.input("x", (2, 6, 67, 13)), 0.03, 128)
    inner = g.rounded(g.op("Relu", g.qdq_convolution(x, 6, 200, (3, 3), DENSE, pads=[1] * 4)), 0.02, 0)
    outer = g.rounded(g.qdq_convolution(inner, 200, 6, (3, 3), DENSE, pads=[1] * 4), 0.0413, 131)
    model, feed = g.model(g.rounded(g.op("Add", outer, x), 0.0371, 90)), {"x": g.random(2, 6, 67, 13)}
    module = assert_matches(model, feed, step=0.08, arch="x86-64-v3")
    assert all(saving in layer.reason for layer in module.layers)
    ((narrower,),) = run_emulated(sparsec.compile(model, arch="x86-64-v2", verify=False), feed)
    assert np.mean(narrower != module.run(None, feed)[0]) < 0.01  # it has no fused multiply-add


@pytest.mark.parametrize(("channels", "level", "sides"), [(114, 128, [2, 4]), (115, 128, [2]), (1, 228, [2])])
def test_a_form_is_not_offered_if_any_input_could_overflow_it(channels, level, sides):
    weight = Matrix(np.full((1, 9 * channels), -level))
    assert [side for side in TRANSFORMS if format_of(side).is_exact(weight)] == sides


@pytest.mark.parametrize(("arch", "chosen"), [("x86-64-v3", True), ("x86-64-v4-vnni", False), ("aarch64", False)])
def test_it_is_chosen_only_where_bytes_have_no_dot_product(arch, chosen):
    g = QuantisedGraph()
    y = g.qdq_convolution(g.rounded(g.input("x", (1, 64, 28, 28)), 0.03, 128), 64, 64, (3, 3), DENSE, pads=[1] * 4)
    assert ("Winograd" in sparsec.analyze(g.model(y), arch=arch).layers[0].reason) == chosen
