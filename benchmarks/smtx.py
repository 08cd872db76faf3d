"""Sparsity patterns in the .smtx files of the Deep Learning Matrix Collection."""

from pathlib import Path

import numpy as np
import scipy.sparse


def read_smtx(path: Path) -> scipy.sparse.csr_array:
    """[outputs, inputs], with random values. The file is CSR without values: sizes, row starts, columns."""
    sizes, starts, columns = (*path.read_text().splitlines(), "")[:3]
    rows, width, count = map(int, sizes.split(","))
    rng = np.random.default_rng(count)
    values = (rng.uniform(0.1, 1, count) * rng.choice([-1, 1], count)).astype(np.float32)
    indices = [np.array(line.split(), np.int32) for line in (columns, starts)]
    return scipy.sparse.csr_array((values, *indices), shape=(rows, width))
