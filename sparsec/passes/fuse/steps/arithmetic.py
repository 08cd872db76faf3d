"""Bias, scale, BatchNorm, residual and gate."""

from collections.abc import Iterator

import numpy as np
from tvm import relax

from sparsec.epilogues import Bias, Gate, Residual, Scale, Step
from sparsec.ir import array_of, shape_of
from sparsec.passes.fuse.steps.match import Match, Site
from sparsec.passes.graph import Var
from sparsec.passes.shapes import is_float_tensor, same_shape


def match_arithmetic(site: Site, user: Var) -> Iterator[Match]:
    operator = site.graph.operator(user)
    if operator == "nn.batch_norm":
        yield from _batch_norm(site, user)
    elif operator in ("add", "subtract", "multiply", "divide") and same_shape(shape_of(user), shape_of(site.value)):
        left, right = site.graph.arguments(user)
        comes_first = left.same_as(site.value)
        other = right if comes_first else left
        if (vector := site.per_feature(other)) is not None:
            if step := _affine(operator, vector, comes_first):
                yield Match((step,), user, frozenset([user]))
        elif operator in ("add", "multiply") and not other.same_as(site.value):
            if is_float_tensor(other) and same_shape(shape_of(other), shape_of(user)):
                yield Match((Residual() if operator == "add" else Gate(),), user, frozenset([user]), (other,))


def _affine(operator: str, vector: np.ndarray, value_comes_first: bool) -> Step | None:
    if operator == "add":
        return Bias(vector)
    if operator == "subtract":
        return Bias(-vector) if value_comes_first else Scale(np.full_like(vector, -1), vector)
    if operator == "divide":
        if not value_comes_first:
            return None
        with np.errstate(all="ignore"):
            vector = 1 / vector
    # An infinite factor would turn the zero shift into NaN once steps are merged.
    return Scale(vector, np.zeros_like(vector)) if np.isfinite(vector).all() else None


def _batch_norm(site: Site, user: Var) -> Iterator[Match]:
    graph = site.graph
    attributes, item = graph.attributes(user), graph.only_user(user)
    parameters = [array.astype(float) for array in map(array_of, graph.arguments(user)[1:]) if array is not None]
    taken = graph.value(item)
    if not isinstance(taken, relax.TupleGetItem) or taken.index != 0 or len(parameters) != 4:
        return
    if attributes.axis % site.rank == site.axis and not attributes.training:
        gain, shift, mean, variance = parameters
        with np.errstate(all="ignore"):
            factors = gain / np.sqrt(variance + attributes.epsilon)
        if np.isfinite(factors).all():
            step = Scale(factors.astype(np.float32), (shift - mean * factors).astype(np.float32), "batch_norm")
            yield Match((step,), item, frozenset([user, item]))
