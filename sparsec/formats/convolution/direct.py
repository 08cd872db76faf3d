"""Convolution weights that are stored as the file has them."""

from dataclasses import dataclass

import numpy as np

from sparsec.formats.format import Arrays, Format
from sparsec.sparsity.matrix import Matrix


@dataclass(frozen=True)
class Direct(Format):
    """For plain loops, which take any convolution."""

    family = "dense"

    def pack(self, matrix: Matrix) -> Arrays:
        return (matrix.dense().flatten(),)

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        return arrays[0].reshape(shape)


@dataclass(frozen=True)
class Depthwise(Direct):
    """For the stencil kernel, where each output channel reads one input channel."""
