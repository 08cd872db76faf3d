"""Small summaries of a weight, which outlive it."""

import numpy as np

from sparsec.sparsity.matrix import Matrix
from sparsec.tools.analysis.records import Picture

_SIDE = 48
_BINS = 24
_SAMPLED = 1 << 14
_TINY = 0.01  # of the layer's RMS; under 1% of a trained layer's weights are that small


def picture_of(weight: Matrix) -> tuple[Picture, np.ndarray]:
    """The picture, and the non-zeros of each row."""
    rows, columns = weight.shape
    cells = min(rows, _SIDE), min(columns, _SIDE)
    if weight.nonzeros == weight.size:
        corner, density, lengths = np.ones(cells, bool), np.ones(cells), np.full(rows, columns)
    elif weight.sparsity < 0.5:  # its indices would be larger than itself
        kept = weight.dense() != 0
        corner, lengths = kept[:_SIDE, :_SIDE].copy(), np.count_nonzero(kept, axis=1)
        bands = np.stack([np.count_nonzero(band, axis=0) for band in np.split(kept, _edges(rows, cells[0])[1:-1])])
        density = np.add.reduceat(bands, _edges(columns, cells[1])[:-1], axis=1) / _areas(weight, cells)
    else:
        csr = weight.csr
        corner, lengths = csr[:_SIDE, :_SIDE].toarray() != 0, np.diff(csr.indptr)
        indices = np.split(csr.indices.astype(np.int64), csr.indptr[_edges(rows, cells[0])[1:-1]])
        counts = [np.bincount(band * cells[1] // columns, minlength=cells[1]) for band in indices]
        density = np.stack(counts) / _areas(weight, cells)
    longest = int(lengths.max(initial=0))
    bins = min(_BINS, longest + 1)
    return Picture(corner, density, np.bincount(lengths * bins // (longest + 1), minlength=bins)), lengths


def nearly_zero(weight: Matrix) -> float:
    """The share of the weights that are tiny beside the others, but not zero."""
    if not weight.nonzeros:
        return 0.0
    values = weight.csr.data if weight.sparsity >= 0.5 else weight.dense()
    if values.size > _SAMPLED:
        values = values[np.unravel_index(np.random.default_rng(0).integers(0, values.size, _SAMPLED), values.shape)]
    sizes = np.abs(values[np.isfinite(values) & (values != 0)], dtype=np.float64)
    if not sizes.size:
        return 0.0
    return float(np.mean(sizes < _TINY * np.sqrt(np.mean(sizes**2)))) * (1 - weight.sparsity)


def _edges(length: int, cells: int) -> np.ndarray:
    """Position p lies in the cell p * cells // length."""
    return -(-np.arange(cells + 1) * length // cells)


def _areas(weight: Matrix, cells: tuple[int, int]) -> np.ndarray:
    return np.outer(*(np.diff(_edges(length, count)) for length, count in zip(weight.shape, cells, strict=True)))
