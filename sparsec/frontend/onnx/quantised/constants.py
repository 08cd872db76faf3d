"""A constant that the file stores as integers and scales."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from sparsec.frontend.onnx import weights
from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.values import Deferred
from sparsec.sparsity.quantised import QuantisedMatrix


@dataclass(frozen=True, eq=False)
class QuantisedConstant(Deferred):
    """(stored - zero) * scale. The three have one rank, and a `block` of entries along `axis` shares a scale."""

    stored: np.ndarray
    zero: np.ndarray
    scale: np.ndarray
    axis: int = 0
    block: int = 1
    rounds_inputs: bool = False  # as a weight, it lets each block of inputs be rounded to 8 bits

    def resolve(self, graph: Graph) -> np.ndarray:
        return np.asarray(np.multiply(self.levels(), self.spread(self.scale), dtype=np.float32))

    def spread(self, parameter: np.ndarray) -> np.ndarray:
        """So that it broadcasts against the stored values."""
        if self.block == 1 or parameter.shape[self.axis] == 1:
            return parameter
        return np.take(parameter, np.arange(self.stored.shape[self.axis]) // self.block, self.axis)

    def levels(self) -> np.ndarray:
        """A weight that equals its zero-point becomes 0."""
        if not self.zero.any():
            return self.stored
        wide = np.int16 if self.stored.itemsize == 1 else np.int64
        return self.stored.astype(wide) - self.spread(self.zero).astype(wide)

    def transposed(self, order: Sequence[int]) -> "QuantisedConstant":
        stored, zero, scale = (array.transpose(order) for array in (self.stored, self.zero, self.scale))
        return replace(self, stored=stored, zero=zero, scale=scale, axis=list(order).index(self.axis))

    def as_weight(self, node: Node, index: int, factor: float = 1.0) -> relax.Expr | None:
        """Taken as [outputs, inputs, *window]. None if it is over 8 bits, or its scales suit no narrow kernel."""
        shape, scale = self.stored.shape, self.scale
        grouped = self.block > 1 and self.axis == 1 and len(shape) == 2
        if self.stored.itemsize > 1 or 0 in shape or not np.isfinite(scale).all():
            return None
        if not grouped:
            if math.prod(scale.shape[1:]) > 1:
                return None
            scale = self.spread(scale)
        levels = self.levels().reshape(shape[0], -1)
        if levels.dtype != np.int8 and levels.min() >= -128 and levels.max() <= 127:
            levels = levels.astype(np.int8)
        matrix = QuantisedMatrix(
            levels, scale.reshape(len(scale), -1), self.block if grouped else None, self.rounds_inputs
        )
        return weights.stored(node, index, matrix, factor, shape)
