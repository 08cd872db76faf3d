"""Every schedule of every format, on the emulator. Each array has an allocation of its own, so any overrun shows."""

import numpy as np
import pytest

from benchmarks.gpu.bundle import all_formats
from benchmarks.gpu.device.cases import Packed, make_input, make_weight, patterns_for
from benchmarks.gpu.trials import build_trial
from sparsec.formats.cuda import Bitmask, Blocks, Codes, Csr, Deltas, DenseRows, Fragments, TwoOfFour
from sparsec.hardware import Gpu
from sparsec.schedules.cuda.layer import schedules_for

HOPPER = Gpu("sm_90a")


def name_of(stored):
    return f"{type(stored).__name__}-{stored.name}-{stored.numbers}"


def assert_right(module, packed, x, number, name):
    got = module.run([f"output{number}"], packed.feed(x, number))[0]
    assert packed.error(x, got) < (1e-3 if x.dtype == np.float16 else 5e-6), (name, len(x))


@pytest.mark.parametrize("stored", all_formats(), ids=name_of)
def test_each_schedule_one_past_its_tile(emulator, stored):
    """The inputs are not a whole number of chunks, and make more stages than a short ring holds."""
    schedules = schedules_for(stored, wgmma=True)
    tiles = [[int(size) for size in schedule.tile.split("x")] for schedule in schedules]
    outputs, inputs = max(rows for rows, _ in tiles) + 1, 5 * 128 // stored.dtype.itemsize + 3
    module = build_trial(schedules, outputs, inputs, HOPPER)
    pattern = "blocks 0.3" if isinstance(stored, Blocks) else patterns_for(stored)[-1]
    packed = Packed(stored, make_weight(pattern, outputs, inputs, stored.dtype))
    for number, (schedule, (_, tokens)) in enumerate(zip(schedules, tiles, strict=True)):
        assert_right(module, packed, make_input(tokens + 1, inputs, stored.dtype), number, schedule.name)


NARROW = [
    (Fragments(codes=Codes("bfloat16")), "mma_32x32"),
    (Fragments(codes=Codes("int8")), "token_16x1"),
    (Fragments(codes=Codes("uint4", 32)), "mma_64x64"),
    (Fragments(codes=Codes("uint8", 16)), "token_16x1"),
    (Fragments(half=True, codes=Codes("int8")), "split_32x16"),
    (Fragments(half=True, codes=Codes("uint4", 16)), "token_16x1"),
    (Fragments(half=True, codes=Codes("uint8", 64)), "wgmma_128x128"),
    (TwoOfFour(half=True, codes=Codes("int8")), "mma_64x64"),
    (TwoOfFour(half=True, codes=Codes("uint4", 16)), "split_16x8"),
    (TwoOfFour(half=True, codes=Codes("uint4", 32)), "wgmma_128x128"),
    (Bitmask(codes=Codes("float16")), "mma_64x32"),
    (Bitmask(codes=Codes("int8")), "token_16x1"),
    (Bitmask(half=True, codes=Codes("int8")), "split_32x16"),
    (Deltas(half=True, codes=Codes("int8")), "steps_32x1"),
    (Blocks(rows=32, codes=Codes("int8")), "mma_32x32"),
    (Csr(codes=Codes("int8")), "subwarps_32x32"),
    (Csr(half=True, codes=Codes("int8")), "rows_4x1"),
    (DenseRows(codes=Codes("bfloat16")), "rows_4x4"),
    (DenseRows(half=True, codes=Codes("int8")), "rows_16x1"),
]


@pytest.mark.parametrize(("stored", "tile"), NARROW, ids=lambda each: each if isinstance(each, str) else name_of(each))
def test_narrow_weights_are_widened_on_the_chip(emulator, stored, tile):
    (schedule,) = (each for each in schedules_for(stored, wgmma=True) if each.name.endswith(f"_{tile}"))
    outputs, inputs = 35, 304 if isinstance(stored, DenseRows) else 299
    packed = Packed(stored, make_weight(patterns_for(stored)[-1].replace("0.9", "0.6"), outputs, inputs, stored.dtype))
    module = build_trial([schedule], outputs, inputs, HOPPER)
    assert_right(module, packed, make_input(3, inputs, stored.dtype), 0, schedule.name)


@pytest.mark.parametrize("stored", [Bitmask(), Bitmask(half=True)], ids=name_of)
def test_a_bitmask_expands_any_stage_from_empty_to_full(emulator, stored):
    """Each token picks one input, so the answer is the weight itself."""
    schedule, rng = schedules_for(stored)[2], np.random.default_rng(0)
    shares = np.array([[0, 1, 0.5], [1, 0.02, 0.98]]).repeat(16, axis=0).repeat(64, axis=1)
    weight = (rng.integers(1, 999, shares.shape) * (rng.random(shares.shape) < shares)).astype(np.float32)
    feed = Packed(stored, weight).feed(np.eye(192, dtype=stored.dtype), 0)
    np.testing.assert_array_equal(build_trial([schedule], 32, 192, HOPPER).run(None, feed)[0], weight.T)


def test_a_row_of_steps_takes_many_turns(emulator):
    stored = Deltas(half=True)
    schedules, packed = schedules_for(stored)[1:], Packed(stored, make_weight("uneven 0.5", 5, 2100, stored.dtype))
    module = build_trial(schedules, 5, 2100, HOPPER)
    for number, schedule in enumerate(schedules):
        assert_right(module, packed, make_input(2, 2100, stored.dtype), number, schedule.name)


@pytest.mark.parametrize("stages", [1, 2, 9])
def test_wgmma_takes_stages_in_pairs(emulator, stages):
    stored, inputs = TwoOfFour(half=True), 64 * stages
    schedule = schedules_for(stored, wgmma=True)[0]
    packed = Packed(stored, make_weight("2:4", 20, inputs, stored.dtype))
    assert_right(build_trial([schedule], 20, inputs, HOPPER), packed, make_input(3, inputs, stored.dtype), 0, stages)


EDGE_FORMATS = [
    Fragments(),
    TwoOfFour(half=True),
    Blocks(half=True, rows=16),
    Bitmask(half=True),
    Deltas(half=True),
    Csr(split=True),
    Csr(half=True),
    DenseRows(),
]


@pytest.mark.parametrize("stored", EDGE_FORMATS, ids=name_of)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (32, 640)])
def test_edges_of_the_smallest_tile(emulator, stored, outputs, inputs):
    """Whole tiles that go round the longest ring, and the least there can be; with empty rows, and with no non-zero."""
    schedule = schedules_for(stored)[-1]
    module = build_trial([schedule], outputs, inputs, HOPPER)
    weight = make_weight("2:4", outputs, inputs, stored.dtype)
    weight[1:17] = 0
    weight[0, 0], weight[0, 1:4] = 0.5, 0
    tile = int(schedule.tile.split("x")[1])
    for tokens in {1, max(tile - 1, 1), tile, 2 * tile}:
        assert_right(module, Packed(stored, weight), make_input(tokens, inputs, stored.dtype), 0, schedule.name)
    nothing = Packed(stored, np.zeros_like(weight))
    assert not module.run(None, nothing.feed(make_input(3, inputs, stored.dtype), 0))[0].any()
    assert module.run(None, nothing.feed(make_input(0, inputs, stored.dtype), 0))[0].shape == (0, outputs)


@pytest.mark.parametrize("stored", [Csr(), Csr(split=True)], ids=name_of)
def test_a_skipped_zero_spreads_no_nan(emulator, stored):
    schedules = schedules_for(stored)[:2]
    module = build_trial(schedules, 3, 9, HOPPER)
    weight = np.zeros((3, 9), np.float32)
    weight[0, 4] = weight[1, 0] = 2
    x = np.full((1, 9), np.nan, np.float32)
    x[0, 4] = 3
    for number in range(len(schedules)):
        np.testing.assert_array_equal(
            module.run(None, Packed(stored, weight).feed(x, number))[number], [[6, np.nan, 0]]
        )


def test_fp32_on_tensor_cores_passes_an_infinity_on(emulator):
    module = build_trial(schedules_for(Fragments())[-1:], 2, 2, HOPPER)
    feed = Packed(Fragments(), np.array([[1, 1], [-0.1, 1]], np.float32)).feed(np.array([[np.inf, 1]], np.float32), 0)
    np.testing.assert_array_equal(module.run(None, feed)[0], [[np.inf, -np.inf]])


def test_fp16_accumulates_in_fp32(emulator):
    """In fp16, 2048 + 1 is 2048."""
    for stored in (Fragments(half=True), Csr(half=True), DenseRows(half=True)):
        module = build_trial(schedules_for(stored)[-1:], 1, 1025, HOPPER)
        weight = np.array([[2048] + [1] * 1024], np.float32)
        assert module.run(None, Packed(stored, weight).feed(np.ones((1, 1025), np.float16), 0))[0] == 3072
