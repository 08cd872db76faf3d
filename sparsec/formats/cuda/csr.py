"""CSR with rows padded for vector loads, and the tables that deal its rows out to threads.

Consecutive rows form a band, which is the work of one thread block. A band has 32 segments, each a run of one row's
non-zeros for one subwarp. Segments are sorted by length, so the subwarps of a warp finish together, and bands by
their longest segment, so the slowest blocks start first.
"""

from dataclasses import dataclass

import numpy as np

from sparsec.formats.cuda.base import Arrays, GpuFormat, Load
from sparsec.sparsity.matrix import Matrix

GROUP = 4  # non-zeros in one vector load
SEGMENTS = 32
_RUN = 32  # groups that a warp loads at once
_SHORTEST_SPLIT = 32


@dataclass(frozen=True, kw_only=True)
class Csr(GpuFormat):
    """Padding is the value 0 in the column just past the last, which kernels read as 0: it spreads no NaN."""

    family = "csr"
    priced_as = "sparse"

    split: bool = False  # cut long rows into segments of about the mean row's length

    @property
    def name(self) -> str:
        return "csr-split" if self.split else "csr"

    @staticmethod
    def column_dtype(inputs: int) -> np.dtype:
        return np.dtype(np.uint16 if inputs < 1 << 16 else np.int32)

    def load(self, weight: Matrix) -> Load:
        groups = _groups(weight)
        pieces = self._pieces(groups)
        slots = int(groups.sum()) * GROUP
        entries = slots * (self.value_bits // 8 + self.column_dtype(weight.shape[1]).itemsize)
        return Load(
            entries + 4 * len(groups) + 20 * int(pieces.sum()), slots, int((-(-groups // pieces)).max()) * GROUP
        )

    def pack(self, weight: Matrix) -> Arrays:
        csr, inputs = weight.csr, weight.shape[1]
        groups = _groups(weight)
        starts = np.concatenate([[0], np.cumsum(groups)])
        places = _places(csr.indptr, starts)
        slots = max(int(starts[-1]), 1) * GROUP
        stored = self.encoded(csr.data)
        values, columns = np.zeros(slots, stored.dtype), np.full(slots, inputs, self.column_dtype(inputs))
        values[places], columns[places] = stored, csr.indices
        tables = _deal(starts, self._pieces(groups))
        return {"values": values, "columns": columns, "starts": starts.astype(np.int32)} | tables

    def extent(self, arrays: Arrays) -> int:
        return len(arrays["bands"])

    def _pieces(self, groups: np.ndarray) -> np.ndarray:
        """How many segments each row has."""
        if not self.split:
            return np.ones_like(groups)
        limit = max(_SHORTEST_SPLIT // GROUP, int(np.ceil(groups.mean())))
        return np.clip((groups + limit // 2) // limit, 1, SEGMENTS)


def _groups(weight: Matrix) -> np.ndarray:
    return -(-np.diff(weight.csr.indptr).astype(np.int64) // GROUP)


def _places(indptr: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Each non-zero's slot. Neighbours go to neighbouring groups, so that a warp's gather touches few cache lines."""
    row = np.repeat(np.arange(len(starts) - 1), np.diff(indptr))
    run, number = np.divmod(np.arange(len(row)) - indptr[row], _RUN * GROUP)
    first = starts[row] + run * _RUN
    member, group = np.divmod(number, np.minimum(starts[row + 1] - first, _RUN))
    return (first + group) * GROUP + member


def _deal(starts: np.ndarray, pieces: np.ndarray) -> Arrays:
    """`bands`: first row and end row. `segments`: first group, groups, place of its sum. `places`: each row's first."""
    ends = np.concatenate([[0], np.cumsum(pieces)])
    edges = [0]
    while edges[-1] < len(pieces):
        edges.append(int(np.searchsorted(ends, ends[edges[-1]] + SEGMENTS, side="right")) - 1)
    first_rows = np.array(edges[:-1])
    band_of_row = np.repeat(np.arange(len(first_rows)), np.diff(edges))
    first_place = ends[:-1] - ends[first_rows][band_of_row]

    row = np.repeat(np.arange(len(pieces)), pieces)
    piece = np.arange(len(row)) - ends[row]
    begin, end = (starts[row] + np.diff(starts)[row] * cut // pieces[row] for cut in (piece, piece + 1))
    segments = np.zeros((len(first_rows), SEGMENTS, 4), np.int32)
    segments[band_of_row[row], first_place[row] + piece, :2] = np.stack([begin, end - begin], axis=1)
    segments[:, :, 2] = np.arange(SEGMENTS)
    segments = np.take_along_axis(segments, np.argsort(-segments[:, :, 1:2], axis=1, kind="stable"), axis=1)

    order = np.argsort(-segments[:, 0, 1], kind="stable")
    return {
        "bands": np.stack([first_rows, edges[1:]], axis=1).astype(np.int32)[order],
        "segments": segments[order],
        "places": np.stack([first_place, pieces], axis=1).astype(np.uint16),
    }
