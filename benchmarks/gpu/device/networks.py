"""The weights of the models that are timed whole. They come from seeds, so PyTorch's copy need not be shipped.

All non-zeros of a weight have one magnitude, which lets the archive compress a compiled BERT-base.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .cases import make_weight

VOCABULARY, POSITIONS = 4096, 128
HEAD_SIZE = 64


class Dense(NamedTuple):
    weight: np.ndarray  # [outputs, inputs]
    bias: np.ndarray


def dense(pattern: str, outputs: int, inputs: int, seed: int) -> Dense:
    signs = np.sign(make_weight(pattern, outputs, inputs, np.dtype(np.float32), seed)) + np.float32(0)
    magnitude = np.float16((outputs / np.count_nonzero(signs)) ** 0.5)
    bias = np.random.default_rng(seed).uniform(-0.3, 0.3, outputs).astype(np.float16)
    return Dense(signs * np.float32(magnitude), bias.astype(np.float32))


def embeddings(width: int) -> list[np.ndarray]:
    """Of words and of positions."""
    return [dense("dense", rows, width, rows).weight for rows in (VOCABULARY, POSITIONS)]


def encoder_layers(pattern: str, width: int, layers: int) -> Iterator[list[Dense]]:
    """Query, key, value, output, and the feed-forward pair."""
    shapes = [*[(width, width)] * 4, (4 * width, width), (width, 4 * width)]
    for layer in range(layers):
        yield [dense(pattern, *shape, layer * len(shapes) + at) for at, shape in enumerate(shapes)]


def stack_layers(pattern: str, width: int, layers: int) -> list[Dense]:
    """A ReLU follows each."""
    return [dense(pattern, width, width, layer) for layer in range(layers)]
