"""The packed arrays, written out. A mistake that the packer and the emulator share would pass every other test."""

import numpy as np
import pytest

from benchmarks.gpu.device.cases import in_codes, make_weight
from sparsec.formats.cuda import Bitmask, Blocks, Codes, Csr, Deltas, Fragments, TwoOfFour, gpu_formats
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.quantised import QuantisedMatrix


def halves(words):
    return np.ascontiguousarray(words).view(np.float16).tolist()


def test_fragments_follow_the_manual():
    """mma.m16n8k16: lane 4g + t holds a0, a1 at (g, 2t), a2, a3 at (g + 8, 2t), and the same 8 columns on."""
    weight = 100 * np.arange(16, dtype=np.float32)[:, None] + np.arange(64)
    words = Fragments(half=True).pack(Matrix(weight))["values"].reshape(4, 32, 4)
    assert halves(words[0, 0]) == [0, 1, 800, 801, 8, 9, 808, 809]
    assert halves(words[3, 4 * 2 + 1]) == [250, 251, 1050, 1051, 258, 259, 1058, 1059]


def test_two_of_four_follows_the_manual():
    """The manual's legal nibbles are 0100, 1000, 1100, 1001, 1101 and 1110. Which lane holds which is as in CUTLASS."""
    weight = np.zeros((16, 64), np.float32)
    weight[1, [0, 2, 4, 7, 9, 10, 13, 15]] = np.arange(1, 9)
    weight[9, [18, 19, 23]] = 11, 12, 13
    weight[15, [62, 63]] = 21, 22
    words = TwoOfFour(half=True).pack(Matrix(weight))["values"].reshape(-1)
    values, metadata = words[:256].reshape(2, 32, 4), words[256:]
    assert {lane: word for lane, word in enumerate(metadata) if word != 0x44444444} == {
        4: 0x4444_D9C8,
        5: 0x44CE_4444,
        31: 0xE444_4444,
    }
    assert halves(values[0, 4]) == [1, 2, 0, 0, 0, 0, 11, 12]
    assert halves(values[0, 5]) == [3, 4, 0, 0, 0, 0, 0, 13]
    assert halves(values[1, 31]) == [0, 0, 0, 0, 0, 0, 21, 22]


def test_two_of_four_refuses():
    assert "fp16" in TwoOfFour().refusal(Matrix(np.eye(4)))
    assert "more than two" in TwoOfFour(half=True).refusal(Matrix(np.array([[0, 0, 0, 0, 1, 0, 1, 1.0]])))
    assert (
        TwoOfFour(half=True).refusal(Matrix(np.array([[0, 0, 1, 1, 1, 0, 0, 1.0], [0, 0, 0, 0, 1, 1, 0, 0]]))) is None
    )


def test_csr_pads_its_rows_and_sorts_them_by_length():
    arrays = Csr().pack(Matrix(np.array([[0, 1, 0, 0, 0, 0], [0] * 6, [2, 3, 4, 5, 0, 6]], np.float32)))
    assert arrays["values"].tolist() == [1, 0, 0, 0, 2, 4, 6, 0, 3, 5, 0, 0]
    assert arrays["columns"].tolist() == [1, 6, 6, 6, 0, 2, 5, 6, 1, 3, 6, 6]
    assert arrays["starts"].tolist() == [0, 1, 1, 3]
    assert arrays["segments"][0, :3, :3].tolist() == [[1, 2, 2], [0, 1, 0], [1, 0, 1]]


def test_a_split_evens_out_a_long_row():
    weight = np.eye(64, 1024, dtype=np.float32)
    weight[5] = 1
    assert Csr().load(Matrix(weight)).longest == 1024
    assert Csr(split=True).load(Matrix(weight)).longest == 32
    assert Csr(split=True).pack(Matrix(weight))["segments"][..., 1].max() == 8


def test_blocks_list_their_chunks():
    weight = np.zeros((33, 40), np.float32)
    weight[0, 39] = weight[15, 4] = weight[32, 0] = 1
    bsr, ell = (Blocks(rows=16, uniform=uniform).pack(Matrix(weight)) for uniform in (False, True))
    assert (bsr["chunks"][:, :3].tolist(), bsr["starts"].tolist()) == ([[1, 9, -1], [0, -1, -1]], [0, 1, 1, 2])
    assert ell["chunks"][:, :3].tolist() == [[1, 9, -1], [-1, -1, -1], [0, -1, -1]]


def test_a_bitmask_has_each_lanes_bits_and_then_the_values_by_instruction():
    weight = np.zeros((16, 128), np.float32)
    weight[0, [16, 1]], weight[9, 10], weight[1, 2], weight[5, 70] = (1, 2), 3, 4, -0.0
    arrays = Bitmask(half=True).pack(Matrix(weight))
    assert arrays["starts"].tolist() == [0, 9, 17]
    assert {lane: bits for lane, bits in enumerate(arrays["values"][:32]) if bits} == {0: 0x102, 5: 0x41}
    assert halves(arrays["values"][32:36]) == [2, 4, 3, 1, 0, 0, 0, 0]
    assert not arrays["values"][36:].any()


def test_deltas_cut_a_long_step_and_fill_the_last_group():
    weight = np.zeros((3, 60), np.float32)
    weight[0, [0, 3, 19, 36]], weight[2, 33] = (1, 2, 3, 4), 5
    arrays = Deltas().pack(Matrix(weight))
    assert arrays["values"].tolist() == [1, 2, 3, 0, 4, 0, 0, 0, 0, 0, 5, 0, 0, 0, 0, 0]
    assert (arrays["steps"].tolist(), arrays["starts"].tolist()) == ([0x0FF20, 0x1FF], [0, 1, 1, 2])
    assert "more than 24,000 inputs" in Deltas().refusal(Matrix(np.ones((1, 24_001))))


def test_four_bit_codes_share_a_word_and_their_groups_follow():
    levels = np.zeros((16, 64), np.int8)
    levels[0, [0, 1, 8, 16]], levels[8, 0], levels[8, 32] = (1, 2, 3, 4), 5, -2
    scales = np.arange(32, dtype=np.float32).reshape(16, 2)
    words = Fragments(half=True, codes=Codes("uint4", 32)).pack(QuantisedMatrix(levels, scales, 32))["values"].ravel()
    assert words[[0, 1, 64, 65]].tolist() == [0x2_0351, 0x4, 0x2020_2000, 0x2020_2020]
    first, second = words[128:].reshape(2, 20)
    assert first[:4].view(np.float32).tolist() == [0, 16, 2, 18]
    assert (first[16:].tolist(), second[16:].tolist()) == ([0] * 4, [0x200, 0, 0, 0])


@pytest.mark.parametrize(
    "stored", gpu_formats(True) + gpu_formats(True, Codes("int8"), Codes("uint4", 32)), ids=lambda each: each.name
)
def test_the_predicted_size_is_the_packed_size(stored):
    weight = in_codes(make_weight("2:4", 256, 300, np.float16), stored.codes)
    assert stored.load(weight).bytes == pytest.approx(sum(a.nbytes for a in stored.pack(weight).values()), rel=0.02)
