"""What a file may declare. Each limit is checked before anything is allocated for it."""

import math
from collections.abc import Sequence

from sparsec.errors import ModelError

MAX_NODES = 1_000_000  # with local functions inlined
MAX_NESTING = 30  # subgraphs and function calls inside one another
MAX_RANK = 32
MAX_ELEMENTS = 1 << 40  # of one tensor, zeros of a sparse one included
MAX_SPARSE_DIMENSION = 1 << 27  # a sparse matrix still costs an index for each row
MAX_GROWN_BYTES = 4 << 30  # of a tensor that one node makes from much smaller ones


def check_shape(what: str, shape: Sequence[int]) -> None:
    if len(shape) > MAX_RANK:
        raise ModelError(f"{what} declares {len(shape)} dimensions; the limit is {MAX_RANK}")
    if any(size < 0 for size in shape):
        raise ModelError(f"{what} declares the shape {list(shape)}, with a negative size")
    if math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise ModelError(f"{what} declares the shape {list(shape)}; the limit is {MAX_ELEMENTS:,} elements")
