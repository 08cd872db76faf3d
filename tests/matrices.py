"""Weights with the patterns that trouble a format."""

import numpy as np

from sparsec.formats.n_of_m import NOfM
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import find_pattern


def scattered(rng, rows, columns, sparsity):
    values = rng.uniform(0.5, 1.5, (rows, columns)) * rng.choice([-1, 1], (rows, columns))
    return np.where(rng.random((rows, columns)) >= sparsity, values, 0).astype(np.float32)


def uneven(rng, rows, columns):
    """Rows of every length, a full one and empty ones among them, and a run of empty columns."""
    weight = scattered(rng, rows, columns, rng.random((rows, 1)) ** 0.3)
    weight[::3] = 0
    weight[rows // 2] = scattered(rng, 1, columns, 0)
    weight[:, columns // 3 : columns // 2] = 0
    return weight


def n_of_m(rng, rows, columns, n, m):
    kept = rng.random((rows, -(-columns // m), m)).argsort(axis=2) < n
    return scattered(rng, rows, columns, 0) * kept.reshape(rows, -1)[:, :columns]


def weights_for(format, rng, shapes):
    """For each shape, the patterns that the format can hold."""
    for rows, columns in shapes:
        if isinstance(format, NOfM):
            full = n_of_m(rng, rows, columns, format.n, format.m)
            yield from (full, full * (rng.random(full.shape) < 0.5))
            continue
        for weight in (uneven(rng, rows, columns), *(scattered(rng, rows, columns, part) for part in (0.4, 0.9, 1))):
            if not format.refusal(find_pattern(Matrix(weight))):
                yield weight
