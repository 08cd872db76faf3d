"""What happens between attention's two products."""

import math
from dataclasses import dataclass, replace

from tvm import relax

from sparsec import ir
from sparsec.ir import Size, shape_of
from sparsec.ops.quantised import FakeQuantise, Quantisation
from sparsec.passes.fuse.attention.movement import scaled_source
from sparsec.passes.graph import Graph, Var
from sparsec.passes.shapes import filled_with, is_float_tensor, is_view, reshaped, same_shape, same_size
from sparsec.passes.tokenwise import ELEMENTWISE, rebuilt, tensors_of

_HIDES_SCORES = -1e9  # a key whose score is replaced by this gets no weight beside any other
_ABSORBS_SCORES = -1e30  # to replace a score by this is the same as to add this to it
_MOST_STEPS = 15
_MASK_STEPS = 7


@dataclass(frozen=True, eq=False)
class MaskStep:
    """Applied in order to scores of zero, the steps give the mask."""

    kind: str  # "add", "scale", "keep" (where the tensor is true), "drop", "floor", "round" or "cap" (a tanh)
    shape: list[Size]  # of the scores here
    tensor: relax.Expr | None = None
    number: float = 0.0
    grid: Quantisation | None = None


@dataclass(frozen=True, eq=False)
class Scores:
    product: Var
    steps: tuple[MaskStep, ...] = ()

    @property
    def scale(self) -> float:
        return math.prod(step.number for step in self.steps if step.kind == "scale")

    @property
    def cap(self) -> float:
        """What the tanh is multiplied by, or zero if there is none."""
        caps = [at for at, step in enumerate(self.steps) if step.kind == "cap"]
        return replace(self, steps=self.steps[caps[0] :]).scale if caps else 0.0


def find_scores(graph: Graph, softmax: Var) -> Scores | None:
    if int(graph.attributes(softmax).axis) % softmax.ty.ndim != softmax.ty.ndim - 1:
        return None
    scores = _walk_back(graph, graph.arguments(softmax)[0], _MOST_STEPS)
    return scores and _with_low_fillers(scores)


def _with_low_fillers(scores: Scores) -> Scores | None:
    """The kernel adds the mask, and scores would show through -1e9 where a query sees no key at all.

    A lower filler does as well, unless a later step could tell the two apart.
    """
    steps = list(scores.steps)
    for at, step in enumerate(scores.steps):
        if step.kind in ("keep", "drop", "floor") and step.number > _ABSORBS_SCORES:
            later = [other for other in scores.steps[at:] if other.kind != "scale"]
            if not all(other.kind in ("keep", "drop") and other.number == step.number for other in later):
                return None
            steps[at] = replace(step, number=_ABSORBS_SCORES)
    return replace(scores, steps=tuple(steps))


def weighted_sum(graph: Graph, softmax: Var) -> tuple[Var, bool] | None:
    """The product that is the softmax's only use, and whether its NaNs are first replaced by zeros."""
    var, zero_nan = softmax, False
    while True:
        if (cleaned := _without_nan(graph, var)) is not None:
            var, zero_nan = cleaned, True
        elif _regroups_heads(graph, user := graph.only_user(var)) or _grid_of(graph, user):
            var = user
        elif graph.operator(user) == "matmul" and not graph.arguments(user)[1].same_as(var):
            return user, zero_nan
        else:
            return None


def build_mask(graph: Graph, scores: Scores, batch: Size, heads: int, before: Var) -> relax.Expr | None:
    mask: relax.Expr | None = None
    for step in scores.steps:
        tensor = None if step.tensor is None else _unexpanded(graph, step.tensor, before, _MASK_STEPS)
        tensor = None if tensor is None else _by_head(graph, tensor, step.shape, batch, heads, before)
        if step.kind == "add":
            mask = tensor if mask is None else graph.emit(relax.op.add(mask, tensor), before)
        elif tensor is not None:
            choices = [ir.number(0) if mask is None else mask, ir.number(step.number)]
            mask = graph.emit(relax.op.where(tensor, *choices[:: 1 if step.kind == "keep" else -1]), before)
        elif mask is not None:
            operator = relax.op.multiply if step.kind == "scale" else relax.op.maximum
            mask = graph.emit(operator(mask, ir.number(step.number)), before)
    keys = shape_of(scores.product)[-1]
    if mask is not None and not same_size(shape_of(mask)[-1], keys):
        mask = graph.emit(relax.op.broadcast_to(mask, [*shape_of(mask)[:-1], keys]), before)
    return mask


def _unexpanded(graph: Graph, tensor: relax.Expr, before: Var, steps_left: int) -> relax.Expr:
    """One that broadcasts to it. Exporters expand a padding mask to every query, and some to every head."""
    operator = graph.operator(tensor)
    if not steps_left or operator not in ELEMENTWISE:
        return tensor
    given = tensors_of(graph, tensor)
    smaller = [_unexpanded(graph, argument, before, steps_left - 1) for argument in given]
    if operator == "broadcast_to":
        return smaller[0]
    is_unchanged = all(new.same_as(old) for new, old in zip(smaller, given, strict=True))
    return tensor if is_unchanged else graph.emit(rebuilt(graph, tensor, smaller, ()), before)


def _walk_back(graph: Graph, var: relax.Expr, steps_left: int) -> Scores | None:
    if not steps_left or graph.only_user(var) is None or not is_float_tensor(var):
        return None
    if graph.operator(var) == "matmul":
        return Scores(var)
    if _regroups_heads(graph, var):
        return _walk_back(graph, graph.arguments(var)[0], steps_left - 1)
    for source, step in _readings(graph, var):
        if is_float_tensor(source) and same_shape(shape_of(source), shape_of(var)):
            if scores := _walk_back(graph, source, steps_left - 1):
                comes_too_late = step.kind == "cap" and any(other.kind != "scale" for other in scores.steps)
                return None if comes_too_late else replace(scores, steps=(*scores.steps, step))
    return None


def _readings(graph: Graph, var: relax.Expr) -> list[tuple[relax.Expr, MaskStep]]:
    """Which argument may be the scores, and what the operator then does to them."""
    operator, shape = graph.operator(var), shape_of(var)
    if scaling := scaled_source(graph, var):
        return [(scaling[0], MaskStep("scale", shape, number=scaling[1]))]
    if grid := _grid_of(graph, var):
        return [(graph.arguments(var)[0], MaskStep("round", shape, grid=grid))]
    if operator == "tanh":
        return [(graph.arguments(var)[0], MaskStep("cap", shape))]
    if operator not in ("add", "where", "maximum"):
        return []
    *condition, left, right = graph.arguments(var)
    if left.same_as(right):
        return []
    if operator == "add":
        return [(left, MaskStep("add", shape, right)), (right, MaskStep("add", shape, left))]
    readings = []
    for source, other, kind in ((left, right, "keep"), (right, left, "drop")):
        if (low := filled_with(graph, other)) is not None and low <= _HIDES_SCORES:
            readings.append((source, MaskStep(kind if condition else "floor", shape, next(iter(condition), None), low)))
    return readings


def _grid_of(graph: Graph, var: relax.Expr) -> Quantisation | None:
    rounding = graph.spec(var, FakeQuantise)
    return rounding.grid if rounding else None


def _regroups_heads(graph: Graph, var: relax.Expr) -> bool:
    return is_view(graph, var) and same_shape(shape_of(var)[-2:], shape_of(graph.arguments(var)[0])[-2:])


def _without_nan(graph: Graph, var: Var) -> Var | None:
    for user in graph.users(var):
        if graph.operator(user) == "where" and same_shape(shape_of(user), shape_of(var)):
            test, zero, kept = graph.arguments(user)
            tests_it = graph.operator(test) == "isnan" and graph.arguments(test)[0].same_as(var)
            if tests_it and kept.same_as(var) and filled_with(graph, zero) == 0:
                private = graph.is_read_only_by(var, [user, test]) and graph.is_read_only_by(test, [user])
                return user if private else None
    return None


def _by_head(graph: Graph, tensor: relax.Expr, scores: list[Size], batch: Size, heads: int, before: Var) -> relax.Expr:
    """A tensor that broadcasts to these scores, as [batch or 1, heads or 1, queries or 1, keys or 1]."""
    *leading, queries, keys = ([1] * len(scores) + shape_of(tensor))[-len(scores) :]
    if same_shape(scores[:-2], [batch, heads]):
        return reshaped(graph, tensor, [*leading, queries, keys], before)
    if same_size(math.prod(leading), 1):
        return reshaped(graph, tensor, [1, 1, queries, keys], before)
    if not same_shape(leading, scores[:-2]):
        tensor = graph.emit(relax.op.broadcast_to(tensor, [*scores[:-2], queries, keys]), before)
    return reshaped(graph, tensor, [batch, heads, queries, keys], before)
