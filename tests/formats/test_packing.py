"""Every format's arrays, spelt out for one small matrix, and round trips."""

import numpy as np
import pytest

from sparsec.formats.csr import Csr
from sparsec.formats.dense import Dense
from sparsec.formats.ell import Ell
from sparsec.formats.few_tokens.columns import BitmaskColumns, Csc, DenseColumns
from sparsec.formats.few_tokens.gathered import FewTokenSell
from sparsec.formats.hyb import Hyb
from sparsec.formats.n_of_m import NOfM
from sparsec.formats.register_tiles import RegisterTiles
from sparsec.formats.sliced import Bsr, Sell
from sparsec.hardware import CPUS
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import find_pattern
from tests.matrices import n_of_m, scattered, uneven, weights_for
from tests.methods import panel_formats, row_formats

WEIGHT = np.array(
    [
        [1, 0, 2, 0, 0],
        [0, 0, 0, 0, 0],
        [3, 4, 0, 0, 5],
        [0, 0, 6, 0, 0],
    ],
    np.float32,
)
AVX2, AVX512 = CPUS["x86-64-v3"], CPUS["x86-64-v4"]
ALL = sorted({format for cpu in (AVX2, AVX512) for format in (*panel_formats(cpu), *row_formats(cpu, 2))}, key=repr)


def padded(values, size):
    return [*values, *[0] * (size - len(values))]


LITERALS = {
    Dense(height=3, tile=4): [[1, 0, 3, 0, 0, 4, 2, 0, 0, 0, 0, 0, 0, 0, 6, 0, 0, 0, 5, 0]],
    Csr(): [[0, 2, 2, 5, 6], [0, 2, 0, 1, 4, 2], [1, 2, 3, 4, 5, 6]],
    Sell(height=2, tile=4): [
        [2, 0, 2, 4, 1],
        [0, 2, 3, 3, 2, 2],
        [2, 1, 1],
        [0, 0, 2, 1, 2, 2, 0, 0],
        [1, 3, 2, 4, 6, 6, 5, 5],
    ],
    Bsr(block=(2, 2), tile=8): [
        [1, 0, 2],
        [2, 0],
        [3, 2],
        [0, 2, 3, 0, 2],
        [3, 0, 4, 0, 0, 6, 0, 0, 0, 0, 5, 0, 1, 0, 0, 0, 2, 0, 0, 0],
    ],
    Ell(tile=8): [[1, 0, 3], [0, 2, 2, 0, 0, 0, 0, 1, 4, 2, 2, 2], [1, 2, 0, 0, 0, 0, 3, 4, 5, 6, 0, 0]],
    Ell(block=(4, 1), tile=8): [[1, 0, 4], [0, 1, 2, 4], [1, 0, 3, 0, 0, 0, 4, 0, 2, 0, 0, 6, 0, 0, 5, 0]],
    Hyb(tile=8): [[1, 0, 1], [0, 0, 0, 2], [1, 0, 2], [2, 0], [2, 1], [1, 4, 2], [1, 0, 3, 6, 4, 5, 2]],
    NOfM(n=2, m=4, tile=8): [
        [0x20, 0, 0, 0, 0x10, 0, 0x22, 0],
        [1, 2, 0, 0, 0, 0, 0, 0, 3, 4, 5, 0, 6, 0, 0, 0],
    ],
    RegisterTiles(height=2, tile=8): [
        [1, 0, 2],
        [2, 0, 3, 3],
        [1, 2, 0, 1],
        [0, 1, 2, 4, 0, 2, 2],
        [3, 1, 4, 2, 5, 0, 0, 6],
    ],
    DenseColumns(): [[0, 32], [value for column in WEIGHT.T for value in padded(column, 32)]],
    BitmaskColumns(guided=False): [
        [0, 32],
        [byte for mask in (0b0101, 0b0100, 0b1001, 0, 0b0100) for byte in padded([mask], 4)],
        [4, 6, 7, 9, 9, 10],
        [0, 0, 0, 0, 1, 3, 4, 2, 6, 5],
    ],
    Csc(): [[0, 32], [0, 2, 3, 5, 5, 6], [0, 2, 2, 0, 3, 2], [1, 3, 4, 2, 6, 5]],
    FewTokenSell(): [
        [0, 32],
        [0, 1],
        [0, 3],
        padded([2, 0, 3], 8),
        [0, 0, 2, *[5] * 5, 1, 2, *[5] * 6, 4, *[5] * 7],
        [*padded([3, 1, 6], 8), *padded([4, 2], 8), *padded([5], 8)],
    ],
}


@pytest.mark.parametrize("format", LITERALS, ids=repr)
def test_the_arrays_are_as_documented(format):
    assert [array.tolist() for array in format.pack(Matrix(WEIGHT))] == LITERALS[format]


@pytest.mark.parametrize("format", ALL, ids=repr)
def test_unpacking_gives_the_weight_back_and_the_types_never_vary(format):
    types = set()
    for weight in weights_for(format, np.random.default_rng(1), [(1, 1), (4, 4), (5, 17), (37, 131), (18, 530)]):
        arrays = format.pack(Matrix(weight))
        np.testing.assert_array_equal(format.unpack(arrays, weight.shape), weight)
        types.add(tuple(array.dtype for array in arrays))
    assert len(types) == 1


@pytest.mark.parametrize("format", (*panel_formats(AVX512), *row_formats(AVX2, 1)), ids=repr)
def test_the_estimate_of_the_size_is_close(format):
    rng = np.random.default_rng(2)
    weight = n_of_m(rng, 256, 960, format.n, format.m) if isinstance(format, NOfM) else scattered(rng, 256, 960, 0.8)
    packed = sum(array.nbytes for array in format.pack(Matrix(weight)))
    assert format.bytes(find_pattern(Matrix(weight))) == pytest.approx(packed, rel=0.12)


def test_indices_are_as_narrow_as_the_tile_allows():
    matrix = Matrix(scattered(np.random.default_rng(3), 8, 600, 0.5))
    assert [Sell(tile=tile).pack(matrix)[-2].dtype for tile in (240, 512)] == [np.uint8, np.uint16]


def test_n_of_m_holds_only_patterns_that_fit_its_groups():
    rng = np.random.default_rng(4)
    two_of_four, four_of_eight = (find_pattern(Matrix(n_of_m(rng, 32, 64, n, 2 * n))) for n in (2, 4))
    assert not NOfM(n=2, m=4).refusal(two_of_four)
    assert not NOfM(n=4, m=8).refusal(two_of_four)
    assert not NOfM(n=2, m=4).refusal(find_pattern(Matrix(n_of_m(rng, 32, 64, 1, 4) * scattered(rng, 32, 64, 0.5))))
    assert "2:4" in NOfM(n=2, m=4).refusal(four_of_eight)
    assert "2:8" in NOfM(n=2, m=8).refusal(two_of_four)
    assert NOfM(n=2, m=4).refusal(find_pattern(Matrix(scattered(rng, 32, 64, 0.5))))


def test_register_tiles_find_equal_rows_wherever_they_are():
    rng = np.random.default_rng(5)
    kinds = np.arange(96) % 96 < np.arange(10, 90, 10)[:, None]
    weight = scattered(rng, 32, 96, 0) * rng.permutation(np.repeat(rng.permuted(kinds, axis=1), 4, axis=0))
    *_, columns, values = RegisterTiles(height=4).pack(Matrix(weight))
    assert 4 * len(columns) == len(values) == np.count_nonzero(weight)


def test_a_long_row_goes_to_the_tail_of_hyb_and_to_several_lanes_of_sell():
    weight = scattered(np.random.default_rng(6), 64, 960, 0.95)
    weight[7] = 1
    stored = {format: len(format.pack(Matrix(weight))[-1]) for format in (Ell(), Hyb(), FewTokenSell())}
    assert stored[Ell()] == weight.size
    assert max(stored[Hyb()], stored[FewTokenSell()]) < 1.25 * np.count_nonzero(weight)


def test_few_token_bands_hold_equal_work():
    weight = uneven(np.random.default_rng(7), 2048, 1024)
    weight[256:] *= np.random.default_rng(8).random((1792, 1024)) < 0.1
    format = FewTokenSell(threads=2)
    work = np.add.reduceat(np.count_nonzero(weight, axis=1), format.cuts(Matrix(weight))[:-1])
    assert len(work) >= 2
    assert work.max() < 0.6 * work.sum()
