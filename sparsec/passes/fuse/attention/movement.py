"""Follow elements back through the operators that only move or scale them.

Exporters split and join heads in many ways. Instead of knowing each, give every dynamic size a prime of its own,
and see where sample elements come from.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tvm_ffi
from tvm import relax, tirx

from sparsec.ir import Size, array_of, shape_of
from sparsec.passes.fuse.steps.match import scalar_of
from sparsec.passes.graph import Graph
from sparsec.passes.shapes import is_float_tensor, is_view, order_of, simplified
from sparsec.passes.slices import sliced_axis

_PRIMES = (4001, 4003, 4007, 4013, 4019, 4021, 4027, 4049, 4051, 4057, 4073, 4079)  # large, to outlast strides
_MOST_ELEMENTS = 2**62
_SAMPLES = 512


@dataclass(frozen=True, eq=False)
class Origin:
    tensor: relax.Expr
    places: np.ndarray  # flat indices of the samples in it
    factor: float  # that its values are multiplied by on the way


class Tracer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._values: dict[tirx.Var, tirx.Expr] = {}

    def measure(self, shape: Sequence[Size]) -> tuple[int, ...]:
        return tuple(map(self._measure, shape))

    def can_measure(self, *sizes: Size) -> bool:
        return 0 < math.prod(self.measure(sizes)) < _MOST_ELEMENTS

    def samples(self, sizes: Sequence[int]) -> np.ndarray:
        """Coordinates in a [batch, heads, tokens, size]: the start of each head, the far corner, and random ones."""
        starts = np.zeros((sizes[1], 4), np.int64)
        starts[:, 1] = np.arange(sizes[1])
        random = np.random.default_rng(0).integers(sizes, size=(_SAMPLES, 4))
        return np.concatenate([starts, [np.array(sizes) - 1], random]).T

    def sources(self, tensor: relax.Expr, places: np.ndarray, factor: float = 1.0) -> Iterator[Origin]:
        """The tensor itself, then each one further back."""
        origin: Origin | None = Origin(tensor, places, factor)
        while origin and self.can_measure(*shape_of(origin.tensor)):
            if origin.places.max() >= math.prod(self.measure(shape_of(origin.tensor))):
                return  # sizes that are equal only when running were given different primes
            yield origin
            origin = self._step_back(origin)

    def _measure(self, size: Size) -> int:
        """0 if it cannot be worked out, or if it is dynamic and comes to 1, as that would hide the order of axes."""
        if isinstance(size := simplified(size), int):
            return size
        value = simplified(self._substituted(size))
        return value if isinstance(value, int) and value > 1 else 0

    def _substituted(self, size: tirx.Expr) -> tirx.Expr:
        def value(variable: tirx.Var) -> tirx.Expr:
            return self._values.setdefault(variable, tirx.IntImm("int64", _PRIMES[len(self._values) % len(_PRIMES)]))

        return tvm_ffi.structural_map(size, (tirx.Var, value), order="post")

    def _step_back(self, origin: Origin) -> Origin | None:
        graph, var = self._graph, origin.tensor
        if scaling := scaled_source(graph, var):
            return Origin(scaling[0], origin.places, origin.factor * scaling[1])
        part, operator = sliced_axis(graph, var), graph.operator(var)
        if not part and operator not in ("permute_dims", "broadcast_to", "repeat", "take") and not is_view(graph, var):
            return None
        source = part.source if part else graph.arguments(var)[0]
        if not is_float_tensor(source):
            return None
        sizes, own = self.measure(shape_of(source)), self.measure(shape_of(var))
        if is_view(graph, var):
            return Origin(source, origin.places, origin.factor) if math.prod(sizes) == math.prod(own) else None
        at: list[np.ndarray] = list(np.unravel_index(origin.places, own))
        if part:
            at[part.axis] = at[part.axis] + part.start
        elif operator == "permute_dims":
            at = [at[position] for position in np.argsort(order_of(graph, var))]
        elif operator == "broadcast_to":
            at = broadcast_coordinates(at, sizes)
        elif operator == "repeat" and len(own) == len(sizes):
            at = [place // (after // before) for place, after, before in zip(at, own, sizes, strict=True)]
        elif operator == "take" and (chosen := array_of(graph.arguments(var)[1])) is not None and chosen.ndim == 0:
            axis = int(graph.attributes(var).axis) % len(sizes)
            if not -sizes[axis] <= chosen < sizes[axis] or not isinstance(shape_of(source)[axis], int):
                return None
            at.insert(axis, np.full_like(origin.places, int(chosen) % sizes[axis]))
        else:
            return None
        return Origin(source, np.ravel_multi_index(at, sizes), origin.factor) if all(sizes) else None


def broadcast_coordinates(coordinates: Sequence[np.ndarray], sizes: Sequence[int]) -> list[np.ndarray]:
    """In a tensor of these sizes, for coordinates in one that it was broadcast to."""
    own = coordinates[len(coordinates) - len(sizes) :]
    return [np.minimum(place, size - 1) for place, size in zip(own, sizes, strict=True)]


def scaled_source(graph: Graph, var: relax.Expr) -> tuple[relax.Expr, float] | None:
    """The tensor and the positive constant that this is the product of."""
    operator = graph.operator(var)
    if operator not in ("multiply", "divide"):
        return None
    left, right = graph.arguments(var)
    for tensor, number in ((left, scalar_of(right)), (right, scalar_of(left) if operator == "multiply" else None)):
        if number is not None and 1e-12 < number < 1e12 and tensor.ty.ndim == var.ty.ndim:
            return tensor, number if operator == "multiply" else 1 / number
    return None
