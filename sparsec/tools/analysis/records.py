"""What `analyze` returns. Times are predictions, in seconds for one call on one thread."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class FormatCost:
    format: str
    bytes: int | None  # None, like the next two, if the format cannot hold the layer
    index_bytes: int | None  # what is not a non-zero's value: indices and padding
    seconds: float | None
    refusal: str | None


@dataclass(frozen=True)
class Picture:
    corner: np.ndarray  # True for each non-zero among the first rows and columns
    density: np.ndarray  # of the whole matrix, in coarse cells
    row_lengths: np.ndarray  # a histogram, from empty rows to the longest


@dataclass(frozen=True)
class LayerAnalysis:
    name: str
    operator: str
    shape: tuple[int, ...]
    dtype: str  # of the weight in the file
    sparsity: float
    nearly_zero: float  # the share of weights that are tiny, but not zero
    pattern: str
    longest_row: int
    row_imbalance: float  # the longest row's non-zeros over the mean
    thread_imbalance: float  # the busiest thread's work over the mean
    format: str
    runner_up: str | None
    reason: str
    fused: tuple[str, ...]
    formats: tuple[FormatCost, ...]  # the fastest first
    bytes: int
    index_bytes: int
    dense_bytes: int
    tokens: int  # rows, or output pixels
    dense_flops: int
    sparse_flops: int
    activation_bytes: int  # read and written
    seconds: float
    dense_seconds: float
    picture: Picture = field(repr=False, compare=False)


@dataclass(frozen=True)
class WhatIf:
    """The model as `prune` would leave it."""

    pattern: str
    sparsity: float
    seconds: float
    predicted_speedup: float
    bytes: int


@dataclass(frozen=True)
class NextTokenAnalysis:
    context: int  # tokens before it
    cache_bytes: int
    seconds: float
    tokens_per_second: float


@dataclass(frozen=True)
class Analysis:
    """FLOPs count the products between activations too, as in attention. Bytes count only the layers' weights."""

    model: str
    arch: str
    input_shapes: Mapping[str, tuple[int, ...]]
    sparsity: float
    dense_flops: int
    sparse_flops: int
    theoretical_speedup: float
    dense_bytes: int
    bytes: int
    theoretical_compression: float  # weights over non-zeros
    effective_compression: float  # dense bytes over stored ones
    seconds: float
    other_seconds: float  # the part that no layer takes, and that pruning cannot shorten
    dense_seconds: float
    predicted_speedup: float
    layers: tuple[LayerAnalysis, ...]
    what_if: tuple[WhatIf, ...] = ()
    advice: tuple[str, ...] = ()
    next_token: NextTokenAnalysis | None = None  # of a decoder, whose other figures are for the prompt
