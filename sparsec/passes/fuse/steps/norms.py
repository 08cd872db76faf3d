"""LayerNorm and RMSNorm over the last axis."""

from collections import defaultdict

import numpy as np
from tvm import relax

from sparsec.epilogues import Norm
from sparsec.passes.fuse.steps.match import Match, Site, scalar_of
from sparsec.passes.graph import Graph, Var
from sparsec.passes.shapes import features_of


def find_norms(graph: Graph) -> dict[relax.Expr, list[Match]]:
    """For each value, the norms that read it."""
    norms: dict[relax.Expr, list[Match]] = defaultdict(list)
    for var in graph:
        operator = graph.operator(var)
        if operator in ("nn.layer_norm", "nn.rms_norm") and features_of(var):
            source = graph.arguments(var)[0]
            norms[source] += _operator(Site(graph, source, var.ty.ndim - 1), var)
        elif operator in ("divide", "multiply") and features_of(var):
            for source, match in _Decomposed(graph, var).matches():
                norms[source].append(match)
    return norms


def _operator(site: Site, var: Var) -> list[Match]:
    attributes, centred = site.graph.attributes(var), site.graph.operator(var) == "nn.layer_norm"
    gain, *shifts = map(site.per_feature, site.graph.arguments(var)[1:])
    if gain is None or [int(axis) % site.rank for axis in attributes.axes] != [site.axis]:
        return []
    shift = shifts[0] if centred and attributes.center else np.zeros_like(gain)
    gain = np.ones_like(gain) if centred and not attributes.scale else gain
    return [] if shift is None else [Match((Norm(centred, attributes.epsilon, gain, shift),), var, frozenset([var]))]


class _Decomposed:
    """Walks back from d / sqrt(mean(d²) + epsilon), where d is x or x - mean(x). Gain and shift are later steps."""

    def __init__(self, graph: Graph, result: Var) -> None:
        self._graph, self._result = graph, result
        self._covered: set[Var] = set()

    def matches(self) -> list[tuple[relax.Expr, Match]]:
        left, right = self._graph.arguments(self._result)
        divides = self._graph.operator(self._result) == "divide"
        for deviation, factor in [(left, right)] if divides else [(left, right), (right, left)]:
            self._covered = {self._result}
            under_root = self._root(factor) if divides else self._inverse_root(factor)
            epsilon = None if under_root is None else self._epsilon(under_root, deviation)
            if epsilon is not None:
                found = [(deviation, self._match(False, epsilon))]
                source, mean = self._take(deviation, "subtract") or (None, None)
                if source is not None and source.same_as(self._averaged(mean)):
                    found.append((source, self._match(True, epsilon)))
                return found
        return []

    def _match(self, centred: bool, epsilon: float) -> Match:
        ones = np.ones(features_of(self._result) or 0, np.float32)
        return Match((Norm(centred, epsilon, ones, np.zeros_like(ones)),), self._result, frozenset(self._covered))

    def _take(self, expr: relax.Expr, operator: str, second: float | None = None) -> list[relax.Expr]:
        """The arguments, if it is this operator, and its second argument is this number."""
        if self._graph.operator(expr) != operator or expr.ty.ndim != self._result.ty.ndim:
            return []
        arguments = self._graph.arguments(expr)
        if second is not None and scalar_of(arguments[1]) != second:
            return []
        self._covered.add(expr)
        return arguments

    def _root(self, expr: relax.Expr) -> relax.Expr | None:
        return next(iter(self._take(expr, "sqrt") or self._take(expr, "power", 0.5)), None)

    def _inverse_root(self, expr: relax.Expr) -> relax.Expr | None:
        if quotient := self._take(expr, "divide"):
            return self._root(quotient[1]) if scalar_of(quotient[0]) == 1 else None
        return next(iter(self._take(expr, "rsqrt") or self._take(expr, "power", -0.5)), None)

    def _epsilon(self, expr: relax.Expr, deviation: relax.Expr) -> float | None:
        terms = self._take(expr, "add")
        for variance, epsilon in zip(terms, terms[::-1], strict=True):
            square = self._averaged(variance)
            factors = (
                self._take(square, "multiply") or self._take(square, "square") or self._take(square, "power", 2)[:1]
            )
            if factors and all(factor.same_as(deviation) for factor in factors):
                return scalar_of(epsilon)
        return None

    def _averaged(self, expr: relax.Expr) -> relax.Expr | None:
        if not self._take(expr, "mean"):
            return None
        attributes, rank = self._graph.attributes(expr), expr.ty.ndim
        axes = range(rank) if attributes.axis is None else attributes.axis
        last_alone = attributes.keepdims and [int(axis) % rank for axis in axes] == [rank - 1]
        return self._graph.arguments(expr)[0] if last_alone else None
