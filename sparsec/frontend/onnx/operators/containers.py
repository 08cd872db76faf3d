"""Sequences and optional values inside a graph. Their lengths and presence are known when compiling."""

import numpy as np

from sparsec.errors import ModelError, UnsupportedError
from sparsec.frontend.onnx.node import Node, from_front
from sparsec.frontend.onnx.operators.slicing import join, pieces
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.values import TensorList, Value

_ABSENT = TensorList(())  # an optional with no element, known by its identity


@operator("SequenceEmpty", "SequenceConstruct")
def construct(node: Node) -> Value:
    return TensorList(tuple(node.values()) if node.inputs else ())


@operator("SequenceLength")
def length(node: Node) -> Value:
    return np.array(len(_items(node)), np.int64)


@operator("SequenceAt")
def item(node: Node) -> Value:
    items = _items(node)
    return items[_position(node, 1, len(items) - 1)]


@operator("SequenceInsert")
def insert(node: Node) -> Value:
    items = _items(node)
    items.insert(_position(node, 2, len(items)), node.value(1))
    return TensorList(tuple(items))


@operator("SequenceErase")
def erase(node: Node) -> Value:
    items = _items(node)
    del items[_position(node, 1, len(items) - 1)]
    return TensorList(tuple(items))


@operator("ConcatFromSequence")
def concatenate(node: Node) -> Value:
    graph, items, axis = node.graph, _items(node), node.attribute("axis")
    if not items:
        raise ModelError("is given an empty sequence")
    if node.attribute("new_axis", 0):
        items = [node.convert("Unsqueeze", item, np.array([axis])) for item in items]
    return join(graph, items, axis)


@operator("SplitToSequence")
def split(node: Node) -> Value:
    graph, shape = node.graph, node.shape(0)
    axis = from_front(node.attribute("axis", 0), len(shape))
    lengths = node.sizes(1, default=[1])
    if not node.has(1) or node.rank(1) == 0:
        if not (isinstance(shape[axis], int) and isinstance(lengths[0], int)):
            raise UnsupportedError("makes a sequence of dynamic length. Fix the size of its axis with input_shapes")
        whole, rest = divmod(shape[axis], lengths[0])
        lengths = lengths * whole + [rest] * bool(rest)
    items = pieces(graph, node.value(0), axis, lengths)
    if not node.has(1) and not node.attribute("keepdims", 1):
        items = [graph.reshape(item, shape[:axis] + shape[axis + 1 :]) for item in items]
    return TensorList(tuple(items))


@operator("Optional")
def optional(node: Node) -> Value:
    return node.optional(0, _ABSENT)


@operator("OptionalHasElement")
def has_element(node: Node) -> Value:
    return np.array(node.optional(0, _ABSENT) is not _ABSENT)


@operator("OptionalGetElement")
def get_element(node: Node) -> Value:
    if node.value(0) is _ABSENT:
        raise ModelError("is given an optional value with no element")
    return node.value(0)


def _items(node: Node) -> list[Value]:
    if not isinstance(sequence := node.value(0), TensorList):
        raise ModelError("needs a sequence, but is given a tensor")
    return list(sequence.items)


def _position(node: Node, index: int, last: int) -> int:
    position = int(node.constant(index).item()) if node.has(index) else last
    if not -len(_items(node)) <= position <= last or last < 0:
        raise ModelError(f"names position {position} of a sequence of {len(_items(node))}")
    return position
