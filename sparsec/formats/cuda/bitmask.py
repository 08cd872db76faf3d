"""Unstructured zeros for the tensor cores: a bit for each weight, and the non-zeros in the order of the registers.

It is read compressed and expanded on the chip. A slice's stage holds each lane's bits, lowest first, and then the
values by instruction, lane and register, filled up to a whole chunk. Stages differ in length, so `starts` lists them.
"""

from dataclasses import dataclass

import numpy as np

from sparsec.formats.cuda.base import CHUNK_BYTES, Arrays, Load, round_up
from sparsec.formats.cuda.dense import SLICE_ROWS, Fragments, fragments
from sparsec.sparsity.matrix import Matrix


@dataclass(frozen=True, kw_only=True)
class Bitmask(Fragments):
    family = "bitmask"
    priced_as = "bitmask"
    expanding = 1
    masked = True

    @property
    def mask_words(self) -> int:
        return SLICE_ROWS * self.stage_inputs // 32

    @property
    def stage_words(self) -> int:
        """At the most."""
        return self.mask_words + self.value_words

    def load(self, weight: Matrix) -> Load:
        """Half a chunk of filling is counted for each stage."""
        dense = super().load(weight)
        stages = dense.slots // (SLICE_ROWS * self.stage_inputs)
        size = stages * (4 * self.mask_words + CHUNK_BYTES // 2 + 4) + weight.nonzeros * self.value_bits // 8
        return Load(size, dense.slots, dense.longest)

    def pack(self, weight: Matrix) -> Arrays:
        codes = self.whole_stages(self.encoded(weight.dense() + np.float32(0)))  # the sum has no negative zero
        wide = f"u{self.dtype.itemsize}"
        ordered = fragments(codes.view(f"u{codes.itemsize}").astype(wide, copy=False)).view(wide)
        ordered = ordered.reshape(-1, SLICE_ROWS * self.stage_inputs)
        present = ordered != 0
        by_lane = present.reshape(len(present), 4, 32, -1).swapaxes(1, 2).reshape(len(present), -1)
        masks = np.packbits(by_lane, axis=1, bitorder="little").view(f"u{codes.itemsize}")

        counts, chunk = present.sum(axis=1), CHUNK_BYTES // codes.itemsize
        filling = np.arange(chunk) < (round_up(counts, chunk) - counts)[:, None]
        stages = np.concatenate([masks, ordered, np.zeros_like(filling)], axis=1, dtype=masks.dtype, casting="unsafe")
        kept = np.concatenate([np.ones(masks.shape, bool), present, filling], axis=1)
        starts = np.concatenate([[0], np.cumsum(kept.sum(axis=1) // chunk)])
        return {"values": stages[kept].view(np.uint32), "starts": starts.astype(np.int32)}
