"""The roundings that a statically quantised file has between attention's two products."""

import math
from dataclasses import replace

from sparsec.ops.quantised import FakeQuantise, Quantisation, ScoreQuantisation
from sparsec.passes.fuse.attention.scores import Scores
from sparsec.passes.graph import Graph, Var


def split_roundings(
    graph: Graph, scores: Scores, softmax: Var, product: Var
) -> tuple[Scores, ScoreQuantisation] | None:
    """The other steps, and the grids. None if scores are rounded between two masks, which the kernel has as one."""
    masks = [at for at, step in enumerate(scores.steps) if step.kind not in ("scale", "round", "cap")]
    before: list[Quantisation] = []
    after: list[Quantisation] = []
    for at, step in enumerate(scores.steps):
        if step.grid:
            if masks and masks[0] < at < masks[-1]:
                return None
            later = math.prod(other.number for other in scores.steps[at:] if other.kind == "scale")
            (after if masks and at > masks[-1] else before).append(replace(step.grid, scale=step.grid.scale * later))
    weights: list[Quantisation] = []
    var = graph.arguments(product)[0]
    while not var.same_as(softmax):
        rounding = graph.spec(var, FakeQuantise)
        weights[:0] = [rounding.grid] if rounding and rounding.grid else []
        var = graph.arguments(var)[-1 if graph.operator(var) == "where" else 0]
    others = tuple(step for step in scores.steps if not step.grid)
    return replace(scores, steps=others), ScoreQuantisation(tuple(before), tuple(after), tuple(weights))
