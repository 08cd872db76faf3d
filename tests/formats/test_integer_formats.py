import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsec.formats.convolution.tiling import Window
from sparsec.formats.integer import IntegerBlocks, IntegerDense, IntegerGathered
from sparsec.formats.integer.unfolded import Lines, Unfolded
from sparsec.formats.integer.words import gathered_words, neighbour_words
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import find_pattern

KINDS = (IntegerDense, IntegerBlocks, IntegerGathered)


def test_blocks_are_stored_as_documented():
    levels = np.array([[0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 7, -1], [1, 2, 3, 4, 0, 5]])
    sums, cells = IntegerBlocks(tile=8).pack(Matrix(levels))
    assert sums.tolist() == [0, 6, 15]
    longest = [2 | 2 << 16, 0x04030201, 0, 0x0500, 64]
    assert cells.tolist() == [3, *longest, 1 | 1 << 16, 0xFF07, 64, 0]


def test_a_pair_that_could_saturate_is_split():
    words = neighbour_words(Matrix(np.array([[127, 127, 127, -128]])).csr, saturating=True)
    assert words.values.tolist() == [[127, 1, 127, -128], [0, 126, 0, 0]]


def test_unstructured_weights_pair_opposite_signs_instead_of_splitting():
    words = gathered_words(Matrix(np.array([[120, 0, 110, 0, 0, -100, -90]])).csr, saturating=True, tile=8)
    assert (words.columns.tolist(), words.values.tolist()) == ([[5, 0, 6, 2]], [[-100, 120, -90, 110]])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from(KINDS),
    st.tuples(st.integers(1, 11), st.integers(1, 40)),
    st.sampled_from([(-255, 255), (-128, 127), (100, 255), (-255, -100), (-3, 3)]),
    st.sampled_from([0, 0.1, 0.6, 1]),
    st.booleans(),
    st.integers(1, 2),
)
def test_packing_loses_nothing_and_cannot_saturate(kind, shape, limits, density, saturating, height):
    rng = np.random.default_rng(shape)
    matrix = Matrix(rng.integers(*limits, shape, endpoint=True) * (rng.random(shape) < density))
    format = kind(tile=16, height=height, saturating=saturating)
    arrays = format.pack(matrix)
    np.testing.assert_array_equal(format.unpack(arrays, shape), matrix.dense())
    np.testing.assert_array_equal(arrays[0], matrix.dense().sum(axis=1))
    for words in (neighbour_words(matrix.csr, True), gathered_words(matrix.csr, True, 16)):
        pairs = 255 * words.values.astype(int).reshape(-1, 2)
        assert pairs.clip(min=0).sum(axis=1).max(initial=0) < 2**15
        assert pairs.clip(max=0).sum(axis=1).min(initial=0) >= -(2**15)


def test_an_unfolded_weight_has_its_groups_on_the_diagonal():
    weight, lines = Matrix(np.array([[1, 2, 3, 4], [5, 6, 7, 8]])), Lines(taps=2, groups=2, by_tap=True)
    assert lines.arranged(weight).dense().tolist() == [[1, 3, 0, 0, 2, 4, 0, 0], [0, 0, 5, 7, 0, 0, 6, 8]]
    format = Unfolded(IntegerBlocks(), Window((1, 2)), lines)
    np.testing.assert_array_equal(format.unpack(format.pack(weight), weight.shape), weight.dense())


@pytest.mark.parametrize("kind", KINDS)
def test_the_size_estimate_is_close(kind):
    rng = np.random.default_rng(0)
    matrix = Matrix(rng.integers(1, 60, (64, 768)) * (rng.random((64, 768)) < 0.1))
    packed = sum(array.nbytes for array in kind().pack(matrix))
    assert kind().bytes(find_pattern(matrix)) == pytest.approx(packed, rel=0.1)
