"""Unique, by a stable sort that brings equal entries together."""

import numpy as np
from tvm import relax

from sparsec.frontend.onnx import control
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.operators.creation import count_up
from sparsec.frontend.onnx.operators.selection import places_of
from sparsec.frontend.onnx.operators.slicing import join, row_of
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import product, same
from sparsec.frontend.onnx.terms import Term
from sparsec.frontend.onnx.values import Value, dtype_of
from sparsec.ir import Size


@operator("Unique")
def unique(node: Node) -> Value:
    graph, value, axis = node.graph, node.value(0), 0
    if node.attribute("axis", None) is None:
        value = graph.reshape(value, [product(node.shape(0))])
    else:
        axis = node.axis()
    shape = graph.shape(value)
    count, others = shape[axis], [position for position in range(len(shape)) if position != axis]
    rows = graph.reshape(graph.transpose(value, [axis, *others]), [count, product(shape[at] for at in others)])
    rows = graph.cast(rows, "uint8") if dtype_of(rows) == "bool" else rows

    def take(source: Value, places: Value) -> Value:
        return node.convert("Gather", source, places)

    order, numbers = _sorted_rows(node, rows), Term(graph, count_up(graph, count))
    previous = take(order, (numbers - 1).apply("maximum", 0).value)
    differences = Term(graph, take(rows, order)).apply("equal", take(rows, previous)).apply("logical_not").cast("int64")
    changes = Term(graph, node.convert("ReduceSum", differences.value, np.array([1]), keepdims=0))
    begins = (changes > 0) | (numbers < 1)
    starts = places_of(node, begins.value)
    (groups,) = graph.shape(starts)
    ends = take(
        join(graph, [starts, Term.of_size(graph, count, "int64").reshape([1]).value], 0),
        graph.apply("add", count_up(graph, groups), 1),
    )
    firsts, counts = take(order, starts), graph.apply("subtract", ends, starts)
    ranks = graph.apply("subtract", node.convert("CumSum", begins.cast("int64").value, np.array(0)), 1)
    inverse = node.convert("ScatterElements", ranks, order, ranks)
    if not node.attribute("sorted", 1):
        by_appearance = _order(node, firsts)
        firsts, counts = take(firsts, by_appearance), take(counts, by_appearance)
        inverse = take(_order(node, by_appearance), inverse)
    return node.convert("Gather", value, firsts, axis=axis), firsts, inverse, counts


def _sorted_rows(node: Node, rows: Value) -> Value:
    """The order of a dictionary: a stable sort by each column, from the last to the first."""
    graph, (count, width) = node.graph, node.graph.shape(rows)
    if same(width, 1):
        return _order(node, graph.reshape(rows, [count]))

    def step(number: Size, carried: list[Value]) -> list[Value]:
        keys = node.convert("Gather", row_of(graph, rows, 1, width - 1 - number), carried[0])
        return [node.convert("Gather", carried[0], _order(node, keys))]

    return control.repeat(graph, width, [count_up(graph, count)], step)[0]


def _order(node: Node, vector: Value) -> Value:
    return node.graph.emit(relax.op.argsort(node.graph.tensor(vector), 0, False, "int64"))
