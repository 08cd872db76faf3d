"""Packing a convolution's weight loses nothing, and takes about the room that was predicted."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsec.formats.convolution.csf import Csf
from sparsec.formats.convolution.tiling import Tiling, Window
from sparsec.formats.convolution.winograd import Winograd
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import find_pattern

PAIRS = st.tuples(st.integers(1, 4), st.integers(1, 4))
TILINGS = st.builds(Tiling, st.builds(Window, PAIRS, PAIRS, PAIRS), st.just(8), st.integers(1, 8), tall=st.booleans())
SHAPES = st.sampled_from([(1, 1, "csf"), (1, 2, "csf"), (4, 1, "bsr"), (6, 1, "dense")])


def weight_of(rows, columns, sparsity):
    rng = np.random.default_rng(rows)
    return rng.standard_normal((rows, columns), np.float32) * (rng.random((rows, columns)) >= sparsity)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(TILINGS, SHAPES, st.integers(1, 20), st.integers(1, 9), st.integers(1, 9), st.sampled_from([0, 0.8, 0.99, 1]))
def test_unpacking_gives_the_weight_back(tiling, shape, rows, inputs, channels, sparsity):
    format, weight = Csf(tiling, channels, *shape), weight_of(rows, inputs * tiling.window.taps, sparsity)
    np.testing.assert_array_equal(format.unpack(format.pack(Matrix(weight)), weight.shape), weight)


@pytest.mark.parametrize(("size", "outputs"), [((3, 2), (2, 1)), ((3, 3), (4, 2)), ((3, 3), (4, 4))])
def test_winograds_terms_unpack_to_rounding(size, outputs):
    format, weight = Winograd(Tiling(Window(size), 8, 8), 3, 4, outputs), weight_of(9, 7 * size[0] * size[1], 0)
    np.testing.assert_allclose(format.unpack(format.pack(Matrix(weight)), weight.shape), weight, atol=2e-6)


def test_the_taps_of_a_column_share_their_staged_line():
    assert Tiling(Window((3, 3)), 8, 14).channel_vectors == 3 * (14 + 2)
    assert Tiling(Window((3, 3), strides=(2, 2)), 8, 7).channel_vectors == 3 * 2 * (7 + 1)


@pytest.mark.parametrize("shape", [(1, 2, "csf"), (4, 1, "bsr"), (4, 1, "dense")])
def test_the_predicted_size(shape):
    format, weight = Csf(Tiling(Window((3, 3)), 8, 7), 32, *shape), Matrix(weight_of(128, 128 * 9, 0.9))
    packed = sum(array.nbytes for array in format.pack(weight))
    assert format.bytes(find_pattern(weight)) == pytest.approx(packed, rel=0.05)
