"""2:4 for the sparse tensor cores: two fp16 values of every four inputs, and two bits each that say which."""

from dataclasses import dataclass

import numpy as np

from sparsec.formats.cuda.dense import SLICE_ROWS, Fragments
from sparsec.sparsity.matrix import Matrix


def _kept(mask: int) -> list[int]:
    """The two positions stored for a group whose non-zeros are the bits of `mask`. They must differ and ascend."""
    return sorted(sorted(range(4), key=lambda position: not mask >> position & 1)[:2])


_KEPT = np.array([_kept(mask) for mask in range(16)], np.uint8)


@dataclass(frozen=True, kw_only=True)
class TwoOfFour(Fragments):
    """A word of metadata for each lane follows a stage's values."""

    name = "nm2:4"
    family = "nm"
    priced_as = "sparse"

    registers = 4
    metadata_words = 32

    @property
    def spellings(self) -> set[str]:
        return {*super().spellings, "2:4"}

    def refusal(self, weight: Matrix) -> str | None:
        if not self.half:
            return 'sparse tensor cores multiply fp16 numbers (precision=16 or weights="fp16" allows that)'
        if weight.nonzeros > weight.shape[0] * -(-weight.shape[1] // 4) * 2 or _has_full_group(weight):
            return "a group of four inputs has more than two non-zeros"
        return None

    def arrange(self, levels: np.ndarray, zeros: np.ndarray | int) -> np.ndarray:
        kept = _KEPT[_masks(levels.reshape(len(levels), -1, 4))]
        codes = (levels + zeros if self.groups else levels).reshape(len(levels), -1, 4)
        values = np.take_along_axis(codes, kept, axis=2).reshape(len(levels), -1)
        return np.concatenate([self.words(values), _metadata(kept)], axis=2)


def _masks(groups: np.ndarray) -> np.ndarray:
    used = (groups != 0).view(np.uint8)
    return used[..., 0] | used[..., 1] << 1 | used[..., 2] << 2 | used[..., 3] << 3


def _has_full_group(weight: Matrix) -> bool:
    """Of three non-zeros in a group, the first and the third are two apart in the sorted list."""
    csr = weight.csr
    groups = csr.indices // 4
    rows = np.repeat(np.arange(csr.shape[0], dtype=np.int32), np.diff(csr.indptr))
    return bool(np.any((groups[2:] == groups[:-2]) & (rows[2:] == rows[:-2])))


def _metadata(kept: np.ndarray) -> np.ndarray:
    """[slice][stage][lane]. Lane 4g + t describes inputs 16t to 16t + 15: row g in its low half, g + 8 in its high.

    A stage is two m16n8k32 instructions. Sparsity selector 0 reads the lanes with t = 0 and 1, selector 1 the others.
    """
    nibbles = kept[..., 0] | kept[..., 1] << 2
    halves = np.ascontiguousarray(nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view("<u2")
    slices = len(halves) // SLICE_ROWS
    by_lane = halves.reshape(slices, 2, 8, -1, 4).transpose(0, 3, 2, 4, 1)
    return np.ascontiguousarray(by_lane).view("<u4").reshape(slices, -1, 32)
