"""Sliced ELL for a few tokens: each lane is a row, and gathers its own inputs."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import scipy.sparse

from sparsec.formats.few_tokens.base import Named, RowFormat, sparse_bands, starts_of
from sparsec.formats.few_tokens.columns import Csc
from sparsec.formats.tiled import ranks
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

SLICE = 8
_SHORTEST_PIECE = 16
_ROW_WORK = 8  # what a row costs besides its weights


@dataclass(frozen=True, kw_only=True)
class FewTokenSell(RowFormat):
    """A band's rows are sorted by length, and stored as [slice][step][lane]. Long rows take several lanes.

    `slices` finds each band's slices and `steps` each slice's steps. `lanes` names the row, from the band's first,
    that a lane adds to. Padding reads the column after the last, which the kernel sets to zero.
    """

    family = "sell"
    array_names: ClassVar[tuple[str, ...]] = ("cuts", "slices", "steps", "lanes", "columns", "values")

    def row_work(self, matrix: Matrix) -> np.ndarray:
        return np.diff(matrix.csr.indptr) + _ROW_WORK

    def pack_bands(self, matrix: Matrix, cuts: np.ndarray) -> Named:
        lanes, steps, columns, values = zip(*map(_pack_band, sparse_bands(matrix, cuts)), strict=True)
        return {
            "slices": starts_of([np.array([len(band) for band in steps])]),
            "steps": starts_of(list(steps)),
            "lanes": np.concatenate(lanes),
            "columns": np.concatenate(columns),
            "values": np.concatenate(values),
        }

    def unpack_bands(self, arrays: Named, padded: np.ndarray) -> None:
        firsts = np.repeat(arrays["cuts"][:-1], np.diff(arrays["slices"]))
        rows = np.repeat(firsts[:, None] + arrays["lanes"].reshape(-1, SLICE), np.diff(arrays["steps"]), axis=0)
        real = arrays["columns"] < padded.shape[1]
        padded[rows.ravel()[real], arrays["columns"][real]] = arrays["values"][real]

    def bytes(self, pattern: Pattern) -> int:
        return (4 + _column_type(pattern.columns).itemsize) * pattern.nonzeros + 3 * pattern.rows


@dataclass(frozen=True, kw_only=True)
class CscOrSell(FewTokenSell):
    """The layer twice over: as CSC for a call whose inputs are mostly zero, and as sliced ELL for the others."""

    family = "csc"
    name = "csc+sell"
    array_names = ("cuts", "csc_starts", "csc_rows", "csc_values", *FewTokenSell.array_names[1:])

    tallest: int = 4096

    def pack_bands(self, matrix: Matrix, cuts: np.ndarray) -> Named:
        columns = Csc().pack_bands(matrix, cuts)
        return super().pack_bands(matrix, cuts) | {f"csc_{name}": array for name, array in columns.items()}

    def values(self, pattern: Pattern) -> float:
        return 2 * pattern.nonzeros

    def bytes(self, pattern: Pattern) -> int:
        return super().bytes(pattern) + Csc(tallest=self.tallest, threads=self.threads).bytes(pattern)


def _column_type(inputs: int) -> np.dtype:
    return np.dtype(np.uint16 if inputs < 1 << 16 else np.uint32)


def _pack_band(band: scipy.sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    rows, lengths = _pieces(np.diff(band.indptr))
    order = np.argsort(-lengths, kind="stable")
    steps = lengths[order[::SLICE]]
    slice_of, lane_of = np.divmod(np.argsort(order), SLICE)
    first_slot = (np.cumsum(steps) - steps)[slice_of] * SLICE + lane_of
    slots = np.repeat(first_slot, lengths) + ranks(lengths) * SLICE
    columns = np.full(steps.sum() * SLICE, band.shape[1], _column_type(band.shape[1]))
    values = np.zeros(len(columns), np.float32)
    columns[slots], values[slots] = band.indices, band.data
    lanes = np.zeros(len(steps) * SLICE, np.uint16)
    lanes[: len(rows)] = rows[order]
    return lanes, steps, columns, values


def _pieces(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split the rows that would leave the other lanes of their slice idle. Returns each piece's row and length."""
    longest = max(min(np.sort(lengths)[-SLICE] * 5 // 4, -(-lengths.sum() // SLICE)), lengths.max() // (4 * SLICE))
    counts = -(-lengths // max(longest, _SHORTEST_PIECE))
    rows = np.repeat(np.arange(len(lengths)), counts)
    return rows, (lengths[rows] + ranks(counts)) // counts[rows]
