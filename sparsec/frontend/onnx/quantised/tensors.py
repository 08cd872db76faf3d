"""Activations that the file quantises. They stay fp32 in the graph, rounded by `ops.quantised.FakeQuantise`."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from tvm import relax, tirx

from sparsec import ir
from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.values import Deferred, Value, dense, is_constant
from sparsec.ops.quantised import FakeQuantise, Quantisation

SHIFTS = {"uint8": 0, "int8": 128}  # from a stored value to its level on a grid


@dataclass(frozen=True, eq=False)
class Rounded(Deferred):
    """The fp32 values that a quantised tensor stands for."""

    source: Value
    rounding: FakeQuantise

    def resolve(self, graph: Graph) -> relax.Expr:
        tensor = graph.tensor(self.source)
        return graph.emit(ir.call(self.rounding, [tensor], tensor.ty))


@dataclass(frozen=True, eq=False)
class DynamicQuantisation(Deferred):
    """The scale and the zero-point of DynamicQuantizeLinear, both as fp32."""

    source: Value

    def resolve(self, graph: Graph) -> tuple[Value, Value]:
        tensor = graph.tensor(self.source)
        low = graph.apply("minimum", graph.emit(relax.op.min(tensor)), 0.0)
        high = graph.apply("maximum", graph.emit(relax.op.max(tensor)), 0.0)
        spread = graph.apply("divide", graph.apply("subtract", high, low), 255.0)
        scale = graph.apply("where", graph.apply("greater", high, low), spread, 1.0)
        return scale, to_levels(graph, graph.apply("negative", low), scale, 0.0, "uint8")


@dataclass(frozen=True, eq=False)
class FittedScale(Deferred):
    """Times a constant, which is how a file joins it to a weight's scale."""

    grid: DynamicQuantisation
    factor: np.ndarray

    def resolve(self, graph: Graph) -> Value:
        return graph.apply("multiply", graph.resolve(self.grid)[0], self.factor)


@dataclass(frozen=True, eq=False)
class FittedZero(Deferred):
    grid: DynamicQuantisation

    def resolve(self, graph: Graph) -> Value:
        return graph.cast(graph.resolve(self.grid)[1], "uint8")


@dataclass(frozen=True, eq=False)
class Levels(Deferred):
    """The 8-bit tensor itself, which is made only for an operator that needs it."""

    real: Rounded
    dtype: str
    grid: Quantisation | DynamicQuantisation

    def resolve(self, graph: Graph) -> Value:
        if isinstance(self.grid, Quantisation):
            scale, zero = self.grid.scale, float(self.grid.zero_point - SHIFTS[self.dtype])
        else:
            scale, zero = graph.resolve(self.grid)
        return graph.cast(to_levels(graph, self.real.source, scale, zero, self.dtype), self.dtype)

    def has_zero(self, zero: Value) -> bool:
        if isinstance(self.grid, DynamicQuantisation):
            return isinstance(zero, FittedZero) and zero.grid is self.grid
        return single(0 if zero is None else zero) == self.grid.zero_point - SHIFTS[self.dtype]

    def factor_of(self, scale: Value) -> np.ndarray | None:
        """The scale over this tensor's own, if that is a constant."""
        if isinstance(self.grid, DynamicQuantisation):
            return scale.factor if isinstance(scale, FittedScale) and scale.grid is self.grid else None
        return np.asarray(dense(scale) / np.float32(self.grid.scale)) if is_constant(scale) else None


def quantised_dynamically(source: Value) -> tuple[Levels, FittedScale, FittedZero]:
    grid = DynamicQuantisation(source)
    levels = Levels(Rounded(source, FakeQuantise(None)), "uint8", grid)
    return levels, FittedScale(grid, np.ones((), np.float32)), FittedZero(grid)


def grid_of(scale: Value, zero: Value, dtype: str) -> Quantisation | None:
    """None unless the type has 8 bits and the whole tensor has one constant scale and zero-point."""
    step, middle = single(scale), single(0 if zero is None else zero)
    if dtype not in SHIFTS or step is None or middle is None or not 1e-30 < step < 1e30:
        return None
    return Quantisation(step, int(middle) + SHIFTS[dtype])


def single(value: Value) -> float | None:
    """The value of a constant with one element."""
    if isinstance(value, int) or (isinstance(value, np.ndarray) and value.size == 1):
        return float(np.reshape(value, -1)[0])
    return None


def to_levels(graph: Graph, value: Value, scale: Value, zero: Value, dtype: str) -> Value:
    """QuantizeLinear's arithmetic, with an fp32 zero-point and result."""
    limits, steps = ml_dtypes.iinfo(dtype), graph.apply("divide", value, scale)
    whole = np.rint(dense(steps)) if is_constant(steps) else graph.map("round", tirx.nearbyint, steps)
    raised = graph.apply("maximum", graph.apply("add", whole, zero), float(limits.min))
    return graph.apply("minimum", raised, float(limits.max))
