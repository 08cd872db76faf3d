"""Every weight, either row by row or in the order of the tensor cores' registers."""

from dataclasses import dataclass

import numpy as np

from sparsec.formats.cuda.base import Arrays, GpuFormat, Load, padded, round_up
from sparsec.sparsity.matrix import Matrix

SLICE_ROWS = 16  # the M of one mma instruction
STAGE_BYTES = 128  # of each row, for one turn of a tensor-core kernel's main loop
CHUNK_BYTES = 16  # the widest load of one thread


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

    name = "dense"

    def stride(self, inputs: int) -> int:
        return round_up(max(inputs, 1), CHUNK_BYTES // self.dtype.itemsize)

    def load(self, weight: Matrix) -> Load:
        stride = self.stride(weight.shape[1])
        return Load(weight.shape[0] * stride * self.dtype.itemsize, weight.shape[0] * stride, stride)

    def pack(self, weight: Matrix) -> Arrays:
        return {"values": padded(weight.dense(), 1, self.stride(1), self.dtype)}


@dataclass(frozen=True, kw_only=True)
class Fragments(GpuFormat):
    """The dense format of the tensor cores, and the base of their sparse ones."""

    @property
    def name(self) -> str:
        return "dense"

    @property
    def stage_inputs(self) -> int:
        return STAGE_BYTES // self.dtype.itemsize

    @property
    def stage_words(self) -> int:
        """Of one slice."""
        return SLICE_ROWS * STAGE_BYTES // 4

    def load(self, weight: Matrix) -> Load:
        rows, columns = round_up(weight.shape[0], SLICE_ROWS), round_up(weight.shape[1], self.stage_inputs)
        return Load(rows // SLICE_ROWS * (columns // self.stage_inputs) * self.stage_words * 4, rows * columns, columns)

    def pack(self, weight: Matrix) -> Arrays:
        return {"values": fragments(padded(weight.dense(), SLICE_ROWS, self.stage_inputs, self.dtype))}
