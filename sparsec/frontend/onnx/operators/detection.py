"""NonMaxSuppression, as a loop that takes the best remaining box of every image and class at once."""

import numpy as np

from sparsec.frontend.onnx import control
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.operators.creation import count_up
from sparsec.frontend.onnx.operators.selection import places_of
from sparsec.frontend.onnx.operators.slicing import join, row_of
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import least, most
from sparsec.frontend.onnx.terms import Term
from sparsec.frontend.onnx.values import Value
from sparsec.ir import Size

Span = tuple[Term, Term]  # the low and the high edge along one side


@operator("NonMaxSuppression")
def non_max_suppression(node: Node) -> Value:
    graph, (batch, classes, count) = node.graph, node.shape(1)
    spans = _spans(node, batch, classes, count)
    threshold = graph.reshape(node.optional(3, np.zeros((), np.float32)), [])
    scores = Term(graph, node.value(1))
    if node.has(4):
        scores = (scores > graph.reshape(node.value(4), [])).choose(scores, -np.inf)

    def any_left(scores: Term) -> Value:
        return node.convert("ReduceMax", (scores > -np.inf).value, keepdims=0)

    def step(_: Size, carried: list[Value]) -> list[Value]:
        scores = Term(graph, carried[1])
        numbers, highest = Term(graph, count_up(graph, count)), node.convert("ReduceMax", scores.value, np.array([2]))
        first = scores.apply("equal", highest).choose(numbers, Term.of_size(graph, count - 1, "int64"))
        best = node.convert("ReduceMin", first.value, np.array([2]))

        def of_best(edge: Term) -> Term:
            return Term(graph, node.convert("GatherElements", edge.value, best, axis=2))

        chosen = [(of_best(low), of_best(high)) for low, high in spans]
        dropped = (_overlap(spans, chosen) > threshold) | numbers.apply("equal", best)
        left = dropped.choose(-np.inf, scores)
        return [any_left(left), left.value, (Term(graph, highest) > -np.inf).choose(best, -1).value]

    limit = least(most(node.sizes(2, default=[0])[0], 0), count)
    *_, picks = control.repeat(graph, limit, [any_left(scores), scores.value], step, conditional=True)
    steps = graph.shape(picks)[0]
    picks = Term(graph, graph.transpose(picks, [1, 2, 3, 0])).reshape([batch * classes * steps])
    places = Term(graph, places_of(node, (picks >= 0).value))
    groups, width = places / Term.of_size(graph, steps, "int64"), Term.of_size(graph, classes, "int64")
    columns = groups / width, groups.apply("mod", width), Term(graph, node.convert("Gather", picks.value, places.value))
    return join(graph, [column.reshape([*places.shape, 1]).value for column in columns], 1)


def _spans(node: Node, batch: Size, classes: Size, count: Size) -> list[Span]:
    """Each edge is [batch, classes, boxes]."""
    graph = node.graph
    boxes = graph.reshape(graph.expect(node.value(0), [batch, count, 4], "boxes"), [batch, 1, count, 4])
    numbers = [Term(graph, graph.broadcast_to(row_of(graph, boxes, 3, at), [batch, classes, count])) for at in range(4)]
    sides = [(numbers[0], numbers[2]), (numbers[1], numbers[3])]
    if node.attribute("center_point_box", 0):
        return [(centre - length / 2, centre + length / 2) for centre, length in sides]
    return [(one.apply("minimum", other), one.apply("maximum", other)) for one, other in sides]


def _overlap(first: list[Span], second: list[Span]) -> Term:
    """Intersection over union. It is NaN for two empty boxes, which then exceeds no threshold."""
    shared = [(a[0].apply("maximum", b[0]), a[1].apply("minimum", b[1])) for a, b in zip(first, second, strict=True)]
    common = _area(shared)
    return common / (_area(first) + _area(second) - common)


def _area(spans: list[Span]) -> Term:
    height, width = ((high - low).apply("maximum", 0) for low, high in spans)
    return height * width
