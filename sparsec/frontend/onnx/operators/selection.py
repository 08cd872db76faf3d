"""Operators whose outputs' places, or number, depend on the values of their inputs."""

import numpy as np

from sparsec.frontend.onnx.node import Node, from_front
from sparsec.frontend.onnx.operators.creation import count_up
from sparsec.frontend.onnx.operators.slicing import join, part
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import product
from sparsec.frontend.onnx.terms import Term
from sparsec.frontend.onnx.values import Value, dense, is_constant


@operator("NonZero")
def non_zero(node: Node) -> Value:
    graph, shape = node.graph, node.shape(0) or [1]
    places = Term(graph, places_of(node, node.value(0)))
    rest, coordinates = places.reshape([1, *places.shape]), []
    for size in reversed(shape[1:]):
        extent = Term.of_size(graph, size, "int64")
        coordinates.append(rest.apply("mod", extent).value)
        rest /= extent
    return join(graph, [rest.value, *reversed(coordinates)], 0)


@operator("Compress")
def compress(node: Node) -> Value:
    value, axis = node.value(0), node.attribute("axis", None)
    if axis is None:
        value = node.graph.reshape(value, [product(node.shape(0))])
    return node.convert("Gather", value, places_of(node, node.value(1)), axis=axis or 0)


def places_of(node: Node, value: Value) -> Value:
    """The flat indices of the entries that are not zero, in order."""
    graph, size = node.graph, product(node.graph.shape(value))
    if is_constant(value):
        return np.flatnonzero(dense(value))
    flags = Term(graph, value).cast("bool").reshape([size])
    counted = flags.cast("int64").value
    (count,) = graph.measure(graph.tensor(node.convert("ReduceSum", counted)))
    ranks = flags.choose(node.convert("CumSum", counted, np.array(0)), 0)  # all the zeros land on a spare entry
    room = graph.broadcast_to(np.array(0), [count + 1])
    return part(graph, node.convert("ScatterElements", room, ranks.value, count_up(graph, size)), 0, 1, count)


@operator("ReverseSequence")
def reverse_sequence(node: Node) -> Value:
    graph, shape = node.graph, node.shape(0)
    batch, time = (from_front(node.attribute(*default), 2) for default in (("batch_axis", 1), ("time_axis", 0)))

    def along(axis: int, value: Value) -> Term:
        return Term(graph, value).reshape([size if at == axis else 1 for at, size in enumerate(shape)])

    steps = along(time, count_up(graph, shape[time]))
    lengths = along(batch, graph.expect(node.value(1), [shape[batch]], "lengths"))
    sources = (steps < lengths).choose(lengths - 1 - steps, steps)
    return node.convert("GatherElements", node.value(0), graph.broadcast_to(sources.value, shape), axis=time)
