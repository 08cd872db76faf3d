"""Where a step is looked for, and what is found."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from tvm import relax, tirx

from sparsec.epilogues import Step
from sparsec.ir import array_of, shape_of
from sparsec.passes.graph import Graph, Var


@dataclass(frozen=True, eq=False)
class Match:
    steps: tuple[Step, ...]
    result: Var
    covered: frozenset[Var]  # the operators that the steps stand for
    operands: tuple[relax.Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class Site:
    graph: Graph
    value: relax.Expr
    axis: int  # of the features, counted from the front

    @property
    def rank(self) -> int:
        return int(self.value.ty.ndim)

    @property
    def is_last_axis(self) -> bool:
        return self.axis == self.rank - 1

    def per_feature(self, expr: relax.Expr) -> np.ndarray | None:
        """A constant that varies along the features alone, as a vector."""
        array, features = array_of(expr), shape_of(self.value)[self.axis]
        if array is None or array.ndim > self.rank or not isinstance(features, int):
            return None
        shape = (1,) * (self.rank - array.ndim) + array.shape
        if array.size != shape[self.axis] or array.size not in (1, features):
            return None
        return np.broadcast_to(array.reshape(-1), features).astype(np.float32)


Matcher = Callable[[Site, Var], Iterator[Match]]  # the steps that one user of the site's value begins


def scalar_of(expr: relax.Expr) -> float | None:
    if isinstance(expr, tirx.FloatImm | tirx.IntImm):
        return float(expr.value)
    array = array_of(expr)
    return float(array.reshape(-1)[0]) if array is not None and array.size == 1 else None
