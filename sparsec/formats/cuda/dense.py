"""Every weight, either row by row or in the order of the tensor cores' registers."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sparsec.formats.cuda.base import Arrays, GpuFormat, Load, padded, round_up
from sparsec.formats.cuda.values import quantised
from sparsec.sparsity.matrix import Matrix

SLICE_ROWS = 16  # the M of one mma instruction
STAGE_BYTES = 128  # of each row, for one turn of a tensor-core kernel's main loop
GROUP_WORDS = 20  # of a slice: 16 scales and then 16 zero-points, rows g and g + 8 side by side


def fragments(values: np.ndarray, row_bytes: int = STAGE_BYTES) -> np.ndarray:
    """Reorder a matrix into 32-bit words, [slice of 16 rows][stage of `row_bytes`][instruction, lane, register].

    An instruction covers 8 words of each row. Lane 4g + t holds words t and t + 4 of rows g and g + 8, in the
    registers (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4). That is operand A of mma.m16n8k16.f16,
    mma.m16n8k8.tf32, mma.sp.m16n8k32.f16 and of each warp of wgmma.
    """
    words = np.ascontiguousarray(values).view(np.uint32)
    slices, stages = words.shape[0] // SLICE_ROWS, words.shape[1] * 4 // row_bytes
    split = words.reshape(slices, 2, 8, stages, row_bytes // 32, 2, 4)
    return split.transpose(0, 3, 4, 2, 6, 5, 1).reshape(slices, stages, row_bytes * 4)


@dataclass(frozen=True, kw_only=True)
class DenseRows(GpuFormat):
    """Row-major, each row a whole number of chunks."""

    family = "dense"

    def load(self, weight: Matrix) -> Load:
        stride = self.stride(weight.shape[1])
        return Load(weight.shape[0] * stride * self.value_bits // 8, weight.shape[0] * stride, stride)

    def pack(self, weight: Matrix) -> Arrays:
        return {"values": padded(self.encoded(weight.dense()), 1, self.stride(1))}


@dataclass(frozen=True, kw_only=True)
class Fragments(GpuFormat):
    """The dense format of the tensor cores, and the base of their sparse ones.

    A slice's stage holds its values, then what the format adds to place them, then its groups' scales and zero-points.
    """

    family = "dense"
    metadata_words: ClassVar[int] = 0  # of a slice's stage, for the sparse instructions
    masked: ClassVar[bool] = False  # only its non-zeros are stored, after a bit for each weight
    gathers: ClassVar[bool] = False  # a stage's chunks of inputs are listed, and are not the next in the row
    registers: ClassVar[int] = 8  # of a lane, for half a stage

    @property
    def stage_inputs(self) -> int:
        return STAGE_BYTES // self.dtype.itemsize

    @property
    def registers_in_word(self) -> int:
        """Narrow values of several registers share a word. The second value of each starts at bit 16."""
        return 8 * self.dtype.itemsize // self.value_bits

    @property
    def value_words(self) -> int:
        return 2 * 32 * self.registers // self.registers_in_word

    @property
    def groups(self) -> int:
        """In a stage."""
        return self.stage_inputs // self.codes.group if self.codes and self.codes.group else 0

    @property
    def stage_words(self) -> int:
        """Of one slice."""
        return self.value_words + self.metadata_words + self.groups * GROUP_WORDS

    def load(self, weight: Matrix) -> Load:
        rows, columns = round_up(weight.shape[0], SLICE_ROWS), round_up(weight.shape[1], self.stage_inputs)
        return Load(rows // SLICE_ROWS * (columns // self.stage_inputs) * self.stage_words * 4, rows * columns, columns)

    def pack(self, weight: Matrix) -> Arrays:
        if not self.groups:
            return {"values": self.arrange(self.whole_stages(self.encoded(weight.dense())), 0)}
        weight = quantised(weight)
        levels, group = self.whole_stages(weight.levels.astype(np.int16)), self.stage_inputs // self.groups
        zeros = -np.minimum(levels.reshape(len(levels), -1, group).min(axis=2), 0)
        owners = np.minimum(np.arange(0, levels.shape[1], group) // weight.group, weight.scales.shape[1] - 1)
        scales = padded(weight.scales[:, owners], SLICE_ROWS, 1)
        table = np.concatenate([_by_slice(scales), _by_slice(zeros.astype(np.uint8))], axis=2)
        values = self.arrange(levels, zeros.repeat(group, axis=1))
        return {"values": np.concatenate([values, table.reshape(*values.shape[:2], -1)], axis=2)}

    def whole_stages(self, values: np.ndarray) -> np.ndarray:
        return padded(values, SLICE_ROWS, self.stage_inputs)

    def arrange(self, levels: np.ndarray, zeros: np.ndarray | int) -> np.ndarray:
        """[slice][stage][word], up to the groups. A code is its level and its zero-point added."""
        return self.words(levels + zeros if self.groups else levels)

    def words(self, codes: np.ndarray) -> np.ndarray:
        """[slice][stage][word]. Narrow values go by half a stage, and not by instruction, to keep the loads wide."""
        if not self.codes:
            return fragments(codes, self.registers * 16)
        wide = fragments(codes.astype(f"u{self.dtype.itemsize}"), self.registers * 16)
        stages, together = wide.shape[:2], self.registers_in_word
        by_lane = wide.reshape(*stages, 2, -1, 32, 4).swapaxes(3, 4).reshape(*stages, -1, together)
        return sum(by_lane[..., at] << at * self.value_bits for at in range(together))  # type: ignore[return-value]


def _by_slice(table: np.ndarray) -> np.ndarray:
    """[slice][group][word]."""
    slices = table.reshape(-1, 2, 8, table.shape[1]).transpose(0, 3, 2, 1)
    return np.ascontiguousarray(slices).reshape(len(slices), -1, SLICE_ROWS).view(np.uint32)
