from itertools import combinations

import numpy as np
import pytest

from sparsec.backend.memory import Storage, assign_slots


def test_a_chain_needs_two_slots():
    assert assign_slots([Storage(step, step + 1, 100) for step in range(20)]) == 2


def test_the_smallest_free_slot_that_fits_is_taken():
    storages = [Storage(0, 0, 10), Storage(0, 0, 1000), Storage(0, 0, 100), Storage(1, 1, 50), Storage(1, 1, 5000)]
    assert assign_slots(storages) == 3
    assert [storage.slot for storage in storages] == [0, 1, 2, 2, 1]


@pytest.mark.parametrize("seed", range(5))
def test_live_tensors_never_share_and_no_slot_is_spare(seed):
    rng = np.random.default_rng(seed)
    firsts = np.sort(rng.integers(0, 40, 60)).tolist()
    storages = [Storage(first, first + int(rng.integers(8)), int(rng.integers(1, 9))) for first in firsts]
    slots = assign_slots(storages)
    assert all(a.slot != b.slot for a, b in combinations(storages, 2) if b.first <= a.last)
    assert slots == max(sum(storage.first <= step <= storage.last for storage in storages) for step in firsts)
