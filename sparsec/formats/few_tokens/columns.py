"""Formats that store a band one input after another, so that an input which is zero costs nothing."""

from dataclasses import dataclass

import numpy as np

from sparsec.formats.few_tokens.base import (
    Named,
    RowFormat,
    bands_of,
    dense_columns,
    padded_rows,
    sparse_bands,
    starts_of,
)
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

_LEAD_IN = 4  # the bitmask kernel reads this many values before a column's first


@dataclass(frozen=True, kw_only=True)
class DenseColumns(RowFormat):
    """`values` is [band][input][row]."""

    family = "dense"
    array_names = ("cuts", "values")

    tallest: int = 256

    def pack_bands(self, matrix: Matrix, cuts: np.ndarray) -> Named:
        return {"values": np.concatenate([columns.ravel() for columns in dense_columns(matrix, cuts)])}

    def unpack_bands(self, arrays: Named, padded: np.ndarray) -> None:
        inputs = padded.shape[1]
        for _, first, end in bands_of(arrays["cuts"]):
            padded[first:end] = arrays["values"][first * inputs : end * inputs].reshape(inputs, -1).T

    def values(self, pattern: Pattern) -> float:
        return padded_rows(pattern) * pattern.columns


@dataclass(frozen=True, kw_only=True)
class BitmaskColumns(RowFormat):
    """`masks` has a bit for each [band][input][row]. `starts` finds each [band][input] among the `values`.

    A processor with no expand instruction is guided: each four mask bytes are followed by four more, which say where
    the values of each byte's upper half start, counted from the last such place among the previous four.
    """

    family = "bitmask"
    array_names = ("cuts", "masks", "starts", "values")

    guided: bool = True

    def pack_bands(self, matrix: Matrix, cuts: np.ndarray) -> Named:
        masks, lengths, values = [], [], [np.zeros(_LEAD_IN, np.float32)]
        for columns in dense_columns(matrix, cuts):
            kept = columns != 0
            bits = np.packbits(kept, axis=1, bitorder="little")
            masks.append(_with_guides(bits) if self.guided else bits)
            lengths.append(np.bitwise_count(bits).sum(axis=1, dtype=np.int64))
            values.append(np.compress(kept.ravel(), columns))
        flat = np.concatenate([mask.ravel() for mask in masks])
        return {"masks": flat, "starts": starts_of(lengths) + _LEAD_IN, "values": np.concatenate(values)}

    def unpack_bands(self, arrays: Named, padded: np.ndarray) -> None:
        inputs = padded.shape[1]
        kept = np.unpackbits(arrays["masks"].reshape(-1, 8 if self.guided else 4)[:, :4], bitorder="little").astype(
            bool
        )
        for band, first, end in bands_of(arrays["cuts"]):
            values = arrays["values"][arrays["starts"][band * inputs] : arrays["starts"][(band + 1) * inputs]]
            padded[first:end].T[kept[first * inputs : end * inputs].reshape(inputs, -1)] = values

    def bytes(self, pattern: Pattern) -> int:
        bands = self.bands(pattern.rows, pattern.rows * pattern.columns)
        return 4 * pattern.nonzeros + (padded_rows(pattern) // (4 if self.guided else 8) + 4 * bands) * pattern.columns


@dataclass(frozen=True, kw_only=True)
class Csc(RowFormat):
    """Blocks of `height` rows by one input. `starts` finds each [band][input]; `rows` count from the band's first."""

    family = "csc"
    array_names = ("cuts", "starts", "rows", "values")

    height: int = 1
    tallest: int = 4096

    @property
    def name(self) -> str:
        return "csc" if self.height == 1 else f"csc{self.height}x1"

    def row_work(self, matrix: Matrix) -> np.ndarray:
        return np.diff(matrix.csr.indptr) + 1

    def pack_bands(self, matrix: Matrix, cuts: np.ndarray) -> Named:
        lengths, rows, values = [], [], []
        for band in sparse_bands(matrix, cuts):
            blocks = band.T.tocsr().tobsr((1, self.height))
            blocks.sort_indices()
            lengths.append(np.diff(blocks.indptr))
            rows.append((blocks.indices * self.height).astype(np.uint16))
            values.append(blocks.data.ravel())
        return {"starts": starts_of(lengths), "rows": np.concatenate(rows), "values": np.concatenate(values)}

    def unpack_bands(self, arrays: Named, padded: np.ndarray) -> None:
        lengths = np.diff(arrays["starts"])
        band, column = np.divmod(np.repeat(np.arange(len(lengths)), lengths), padded.shape[1])
        rows = (arrays["cuts"][band] + arrays["rows"])[:, None] + np.arange(self.height)
        padded[rows, column[:, None]] = arrays["values"].reshape(-1, self.height)

    def bytes(self, pattern: Pattern) -> int:
        starts = 4 * self.bands(pattern.rows, pattern.nonzeros) * pattern.columns
        return starts + round(self.blocks(pattern) * (2 + 4 * self.height))

    def values(self, pattern: Pattern) -> float:
        return self.blocks(pattern) * self.height

    def blocks(self, pattern: Pattern) -> float:
        return pattern.nonzeros / (self.height * pattern.block_fill.get((self.height, 1), 1.0))


def _with_guides(bits: np.ndarray) -> np.ndarray:
    """uint8 wraps around, which the differences undo."""
    middles = np.cumsum(np.bitwise_count(bits), axis=1, dtype=np.uint8) - np.bitwise_count(bits >> 4)
    groups = middles.reshape(len(bits), bits.shape[1] // 4, 4)
    groups[:, 1:] -= groups[:, :-1, 3:].copy()
    return np.concatenate([bits.reshape(groups.shape), groups], axis=2)
