"""Rows of non-zeros, each with four bits that say how far it lies from the one before, as in MACKO.

A longer step is cut into several by stored zeros. Both the bytes and the work of a product follow the non-zeros.
"""

from dataclasses import dataclass

import numpy as np

from sparsec.formats.cuda.base import Arrays, GpuFormat, Load, round_up
from sparsec.sparsity.matrix import Matrix

GROUP = 8  # entries, whose steps share a word: the first in its lowest bits, and each less one
MOST_INPUTS = 24_000  # a token must fit in shared memory
_LONGEST_STEP = 16


@dataclass(frozen=True, kw_only=True)
class Deltas(GpuFormat):
    """A row starts just before its first column. Zeros fill its last group, and may lie past the last column."""

    family = "delta"
    priced_as = "sparse"

    def refusal(self, weight: Matrix) -> str | None:
        return f"it has more than {MOST_INPUTS:,} inputs" if weight.shape[1] > MOST_INPUTS else None

    def load(self, weight: Matrix) -> Load:
        lengths = round_up(np.diff(_entries(weight)[1][weight.csr.indptr]), GROUP)
        slots = int(lengths.sum())
        return Load(slots * (self.value_bits + 4) // 8 + 4 * (len(lengths) + 1), slots, int(lengths.max(initial=0)))

    def pack(self, weight: Matrix) -> Arrays:
        csr, (gaps, ends) = weight.csr, _entries(weight)
        starts = np.concatenate([[0], np.cumsum(round_up(np.diff(ends[csr.indptr]), GROUP))])
        shifts = np.repeat(starts[:-1] - ends[csr.indptr[:-1]], np.diff(csr.indptr))
        stored, places, slots = self.encoded(csr.data), ends[1:] - 1 + shifts, max(int(starts[-1]), GROUP)
        values, steps = np.zeros(slots, stored.dtype), np.zeros(slots, np.uint8)
        steps[np.arange(ends[-1]) + np.repeat(shifts, np.diff(ends))] = _LONGEST_STEP - 1
        values[places], steps[places] = stored, gaps % _LONGEST_STEP
        words = (steps[0::2] | steps[1::2] << 4).view(np.uint32)
        return {"values": values, "steps": words, "starts": (starts // GROUP).astype(np.int32)}


def _entries(weight: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """The zeros before each non-zero, and the running count of entries, from 0."""
    csr = weight.csr
    gaps, firsts = np.diff(csr.indices, prepend=0) - 1, csr.indptr[:-1][np.diff(csr.indptr) > 0]
    gaps[firsts] = csr.indices[firsts]
    return gaps, np.concatenate([[0], np.cumsum(gaps // _LONGEST_STEP + 1)])
