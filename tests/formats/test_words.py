import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsec.formats.convolution.tiling import Window
from sparsec.formats.convolution.unfolded import Lines, Unfolded
from sparsec.formats.dense_runs import DenseRuns
from sparsec.formats.dense_words import DenseWords
from sparsec.formats.stream import Stream
from sparsec.formats.words import Word, gathered_words, neighbour_words
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import find_pattern

QUADS, SATURATING = Word(4, "int8", splits=True), Word(4, "int8", splits=True, run=1)
WORDS = (QUADS, *(Word(inputs, "int8", True, run) for inputs, run in ((4, 1), (4, 2), (4, 4), (2, 2), (2, 4))))


def formats_of(word, tile=16, height=1):
    sparse = (Stream(word=word, tile=tile, height=height, blocks=blocks) for blocks in (True, False))
    return [(DenseRuns if word == SATURATING else DenseWords)(height=4, tile=tile, word=word), *sparse]


def test_blocks_are_stored_as_documented():
    levels = np.array([[0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 7, -1], [1, 2, 3, 4, 0, 5]])
    (halves,) = Stream(word=QUADS, tile=8, blocks=True, every_row=True).pack(Matrix(levels))
    longest = [2 | 2 << 16, 0x04030201, 0, 0x0500, 64]
    assert halves.view(np.int32).tolist() == [3, *longest, 1 | 1 << 16, 0xFF07, 64, 0]


def test_gathered_pairs_are_stored_as_documented():
    (halves,) = Stream(word=Word(2, "int8"), tile=4).pack(Matrix(np.array([[0, 0, 0, 0, 9], [1, 0, 2, 3, 0]])))
    assert halves.tolist() == [*(1, 2, 1), *(0x0201, 0, 32), *(0x0003, 48, 48), *(1, 1, 0), *(0x0009, 0, 0)]


def test_a_pair_that_could_saturate_is_split():
    words = neighbour_words(Matrix(np.array([[127, 127, 127, -128]])).csr, SATURATING, 8)
    assert words.values.tolist() == [[127, 1, 127, -128], [0, 126, 0, 0]]


def test_unstructured_weights_pair_opposite_signs_instead_of_splitting():
    words = gathered_words(Matrix(np.array([[120, 0, 110, 0, 0, -100, -90]])).csr, SATURATING, 8)
    assert (words.columns.tolist(), words.values.tolist()) == ([[5, 0, 6, 2]], [[-100, 120, -90, 110]])


def test_runs_are_filled_as_far_as_the_weights_allow():
    levels = np.array([[100, 90, 28, 38, -64, -64, -128, 0]])
    words = gathered_words(Matrix(levels).csr, Word(2, "int8", True, 2), 8)
    assert [sorted(run) for run in words.values.reshape(-1, 4).tolist()] == [[-128, 0, 28, 100], [-64, -64, 38, 90]]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.sampled_from(WORDS),
    st.tuples(st.integers(1, 11), st.integers(1, 40)),
    st.sampled_from([(-255, 255), (-128, 127), (100, 255), (-255, -100), (-3, 3)]),
    st.sampled_from([0, 0.1, 0.6, 1]),
    st.integers(1, 2),
)
def test_packing_loses_nothing_and_no_run_can_overflow(word, shape, limits, density, height):
    rng = np.random.default_rng(shape)
    matrix = Matrix(rng.integers(*limits, shape, endpoint=True) * (rng.random(shape) < density))
    dense, *sparse = formats_of(word, height=height)
    for format in (dense, *sparse):
        np.testing.assert_array_equal(format.unpack(format.pack(matrix), shape), matrix.dense())
    if word.run:
        for values in (format.cut(matrix).values for format in sparse):
            runs = 255 * values.astype(int).reshape(-1, word.run, word.inputs // 2, 2)
            assert runs.clip(min=0).sum(axis=(1, 3)).max(initial=0) < 2**15
            assert runs.clip(max=0).sum(axis=(1, 3)).min(initial=0) >= -(2**15)


def test_dense_runs_are_stored_as_documented():
    """The second row is the heavier. Its first 16-bit sum can fall to -255 * 200, which is 18,232 too low."""
    levels = np.array([[1, 2, 3, 4, 5, 6, 7, 8], [-100, 0, 0, 9, -100, 0, 0, 0]])
    _, groups, words = DenseRuns(height=2, tile=8, word=SATURATING).pack(Matrix(levels))
    assert groups.tolist() == [2, 1, 0, -18232, 0]
    assert words[:8].view(np.int16).tolist() == [18232, 0, 0, 0]
    assert words[8:].tolist() == [-100, 0, 0, 9, 1, 2, 3, 4, -100, 0, 0, 0, 5, 6, 7, 8]


def test_smaller_weights_take_longer_dense_runs():
    signs, sizes = np.resize([1, -1, -1], 384), np.repeat([4, 64, 16, 32], 4)
    runs = DenseRuns(height=4, tile=384, word=SATURATING).split(Matrix(sizes[:, None] * signs))
    assert (runs.lengths.tolist(), runs.rest.nonzeros) == ([2, 4, 8, 32], 0)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.tuples(st.integers(1, 11), st.integers(1, 150)), st.sampled_from([5, 20, 60, 200]), st.integers(-40, 40))
def test_no_input_can_overflow_a_dense_run(shape, spread, mean):
    matrix = Matrix(np.random.default_rng(shape).normal(mean, spread, shape).round().clip(-255, 255))
    format = DenseRuns(height=4, tile=56, word=SATURATING)
    _, groups, words = arrays = format.pack(matrix)
    np.testing.assert_array_equal(format.unpack(arrays, shape), matrix.dense())
    steps, count = iter(words.reshape(-1, 4, 4)), -(-shape[1] // 4)
    for depth in np.diff(range(0, count, 14), append=count):
        for run in groups[::9]:
            for length in np.diff(range(0, depth, run), append=depth):
                offsets = next(steps).view(np.int16)
                pairs = 255 * np.array([next(steps) for _ in range(length)], int).reshape(length, 4, 2, 2)
                assert -(2**15) <= pairs.sum(axis=3).min() <= pairs.sum(axis=3).max() < 2**15
                assert (offsets + pairs.clip(max=0).sum(axis=(0, 3))).min() >= -(2**15)
                assert (offsets + pairs.clip(min=0).sum(axis=(0, 3))).max() < 2**15


def test_an_unfolded_weight_has_its_groups_on_the_diagonal():
    weight, lines = Matrix(np.array([[1, 2, 3, 4], [5, 6, 7, 8]])), Lines(taps=2, groups=2, by_tap=True)
    assert lines.arranged(weight).dense().tolist() == [[1, 3, 0, 0, 2, 4, 0, 0], [0, 0, 5, 7, 0, 0, 6, 8]]
    format = Unfolded(Stream(word=QUADS, blocks=True), Window((1, 2)), lines)
    np.testing.assert_array_equal(format.unpack(format.pack(weight), weight.shape), weight.dense())


@pytest.mark.parametrize("format", [*formats_of(QUADS, 384), *formats_of(Word(2, "int8"), 192)], ids=repr)
def test_the_size_estimate_is_close(format):
    rng = np.random.default_rng(0)
    matrix = Matrix(rng.integers(1, 60, (64, 768)) * (rng.random((64, 768)) < 0.1))
    packed = sum(array.nbytes for array in format.pack(matrix))
    assert format.bytes(find_pattern(matrix)) == pytest.approx(packed, rel=0.1)
