"""Activations. A decomposed one is known by its values, since exporters order its operators in many ways."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

from sparsec.epilogues import Activation
from sparsec.passes.fuse.steps.match import Match, Site, scalar_of
from sparsec.passes.graph import Var

_DIRECT = {
    "nn.relu": "relu",
    "nn.gelu": "gelu",
    "nn.gelu_tanh": "gelu_tanh",
    "nn.silu": "silu",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
}
_POINTWISE: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "power": np.power,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "clip": np.clip,
    "negative": np.negative,
    "square": np.square,
    "exp": np.exp,
    "erf": special.erf,
    **{operator: Activation(kind).evaluate for operator, kind in _DIRECT.items()},
}
_DECOMPOSED = (
    *map(Activation, ("gelu", "gelu_tanh", "silu", "quick_gelu", "hard_swish", "squared_relu", "sigmoid", "relu")),
    Activation("hard_sigmoid", (1 / 6, 0.5)),
    Activation("hard_sigmoid", (0.2, 0.5)),
    Activation("clip", (0.0, 6.0)),
)
_MOST_OPERATORS = 16
_FAR = 1e4
_SIZES = np.concatenate([np.linspace(0, 8, 257), np.geomspace(1e-4, 1e38, 85)])
_PROBES = np.concatenate([-_SIZES, _SIZES])
# The two GELUs differ by 5e-4. Constants that were stored as fp16 move a curve by 3e-5.
_TOLERANCE, _HALF_TOLERANCE = 2e-6, 6e-5


class _Curve(NamedTuple):
    values: np.ndarray
    covered: frozenset[Var]
    half_constants: bool


def match_activation(site: Site) -> Iterator[Match]:
    for var, curve in reversed(_curves(site).items()):
        if len(curve.covered) > 1 and (activation := _identify(curve)):
            yield Match((activation,), var, curve.covered)
    for user in site.graph.users(site.value):
        if activation := _single(site, user):
            yield Match((activation,), user, frozenset([user]))


def _single(site: Site, user: Var) -> Activation | None:
    operator = site.graph.operator(user)
    if operator in _DIRECT:
        return Activation(_DIRECT[operator])
    if operator == "nn.leakyrelu":
        return Activation("leaky_relu", (float(site.graph.attributes(user).alpha),))
    if operator not in ("clip", "maximum", "minimum") or user.ty.ndim != site.rank:
        return None
    others = [scalar_of(argument) for argument in site.graph.arguments(user) if not argument.same_as(site.value)]
    limits = [limit for limit in others if limit is not None and not math.isnan(limit)]
    bounds = {"clip": limits, "maximum": [*limits, math.inf], "minimum": [-math.inf, *limits]}[operator]
    if len(bounds) != 2:
        return None
    return Activation("relu") if bounds == [0, math.inf] else Activation("clip", tuple(bounds))


def _curves(site: Site) -> dict[Var, _Curve]:
    """Evaluate, at the probes, the nearby values that depend only on this one and on scalar constants."""
    graph = site.graph
    curves = {site.value: _Curve(_PROBES, frozenset(), True)}
    waiting = graph.users(site.value)
    while waiting and len(curves) <= _MOST_OPERATORS:
        var = waiting.pop(0)
        evaluate = _POINTWISE.get(graph.operator(var) or "")
        if var in curves or not evaluate or var.ty.ndim != site.rank:
            continue
        parts = [curves.get(argument) or _constant(scalar_of(argument)) for argument in graph.arguments(var)]
        known = [part for part in parts if part]
        if len(known) == len(parts):
            with np.errstate(all="ignore"):
                values = evaluate(*(part.values for part in known))
            covered = frozenset([var]).union(*(part.covered for part in known))
            curves[var] = _Curve(values, covered, all(part.half_constants for part in known))
            waiting += graph.users(var)
    return curves


def _constant(value: float | None) -> _Curve | None:
    with np.errstate(over="ignore"):
        return None if value is None else _Curve(np.array(value), frozenset(), float(np.float16(value)) == value)


def _identify(curve: _Curve) -> Activation | None:
    tolerance = _HALF_TOLERANCE if curve.half_constants else _TOLERANCE
    for activation in _DECOMPOSED:
        right = _reference(activation)
        # A Clip that keeps a sigmoid from reaching 0 or 1 is tiny, but a Log after it depends on it.
        saturated = (np.abs(_PROBES) > _FAR) & np.isin(right, (0, 1))
        allowed = np.where(saturated, 0, tolerance * (np.abs(right) + np.minimum(np.abs(_PROBES), 1)))
        if (np.abs(curve.values - right) <= allowed).all():
            return activation
    return None


@cache
def _reference(activation: Activation) -> np.ndarray:
    return activation.evaluate(_PROBES)
