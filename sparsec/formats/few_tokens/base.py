"""What the few-token formats share."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np
import scipy.sparse

from sparsec.formats.format import Arrays, Format
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

Named = dict[str, np.ndarray]

UNIT = 32  # bands are a multiple of this many rows; the last is padded
_BAND_WORK = 1 << 16  # weights that are worth waking a thread for
_ENOUGH_BANDS = 4


@dataclass(frozen=True, kw_only=True)
class RowFormat(Format):
    """The outputs are cut into bands, a thread's unit of work. `pack` holds the whole layer."""

    array_names: ClassVar[tuple[str, ...]]

    tallest: int = 1024  # rows of a band
    threads: int = 1  # that the bands are cut for

    @property
    def unit(self) -> int:
        return UNIT

    def prepared_inputs(self, inputs: int) -> int:
        """How many 32-bit words a token's inputs may take, in the form that its routines read."""
        return inputs + 1

    def refusal(self, pattern: Pattern) -> str | None:
        return "it has over 2**31 non-zeros" if pattern.nonzeros >= 2**31 and not self.is_dense else None

    def pack(self, matrix: Matrix) -> Arrays:
        cuts = self.cuts(matrix)
        named = {"cuts": cuts, **self.pack_bands(matrix, cuts)}
        return tuple(named[name] for name in self.array_names)

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        padded = np.zeros((arrays[0][-1], shape[1]), np.float32)
        self.unpack_bands(dict(zip(self.array_names, arrays, strict=True)), padded)
        return padded[: shape[0]]

    @abstractmethod
    def pack_bands(self, matrix: Matrix, cuts: np.ndarray) -> Named: ...

    @abstractmethod
    def unpack_bands(self, arrays: Named, padded: np.ndarray) -> None: ...

    def bands(self, rows: int, weights: float) -> int:
        """How many are wanted. Uneven rows may need more."""
        return max(-(-rows // self.tallest), min(max(_ENOUGH_BANDS, self.threads), int(weights) // _BAND_WORK))

    def row_work(self, matrix: Matrix) -> np.ndarray:
        """What each row costs, in weights."""
        return np.full(matrix.shape[0], matrix.shape[1])

    def cuts(self, matrix: Matrix) -> np.ndarray:
        """Each band's first row, then the padded end. Bands hold equal work, as far as their height allows."""
        work = np.add.reduceat(self.row_work(matrix).astype(np.int64), np.arange(0, matrix.shape[0], self.unit))
        done, most = np.cumsum(work), self.tallest // self.unit
        wanted = self.bands(matrix.shape[0], done[-1])
        shares = np.searchsorted(done - work / 2, done[-1] * np.arange(1, wanted) / wanted)
        marks = np.unique([0, *shares, len(work)])
        pieces = [np.linspace(a, b, -(-(b - a) // most), endpoint=False).astype(int) for a, b in pairwise(marks)]
        return (np.concatenate([*pieces, [len(work)]]) * self.unit).astype(np.int32)


def padded_rows(pattern: Pattern) -> int:
    return -(-pattern.rows // UNIT) * UNIT


def bands_of(cuts: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Number, first row and end."""
    return ((band, int(first), int(end)) for band, (first, end) in enumerate(pairwise(cuts)))


def dense_columns(matrix: Matrix, cuts: np.ndarray) -> Iterator[np.ndarray]:
    """Each band as [inputs][rows]."""
    dense = matrix.dense()
    for _, first, end in bands_of(cuts):
        columns = np.zeros((matrix.shape[1], end - first), np.float32)
        columns[:, : matrix.shape[0] - first] = dense[first:end].T
        yield columns


def sparse_bands(matrix: Matrix, cuts: np.ndarray) -> Iterator[scipy.sparse.csr_array]:
    for _, first, end in bands_of(cuts):
        band = matrix.csr[first:end]
        band.resize((end - first, matrix.shape[1]))
        yield band


def starts_of(lengths: list[np.ndarray]) -> np.ndarray:
    return np.cumsum(np.concatenate([[0], *lengths])).astype(np.int32)
