"""Operators that read a shape, or change it and leave the elements as they are."""

import math
from collections.abc import Sequence

from tvm import tirx

from sparsec.errors import ModelError, UnsupportedError
from sparsec.frontend.onnx.axes import flags_of, without_flagged
from sparsec.frontend.onnx.graph import Graph, select_entry
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import choose, equal, most, product, same, spell_shape
from sparsec.frontend.onnx.values import Value, symbolic
from sparsec.ir import Size


@operator("Shape")
def shape_(node: Node) -> Value:
    return symbolic(node.shape(0)[node.attribute("start", 0) : node.attribute("end", None)])


@operator("Size")
def size_(node: Node) -> Value:
    return symbolic([node.graph.facts.simplify(product(node.shape(0)))], ())


@operator("Reshape")
def reshape(node: Node) -> Value:
    graph, facts = node.graph, node.graph.facts
    source, asked = node.shape(0), node.sizes(1, "shape")
    need = f"a shape that holds the elements of {spell_shape(source)}, but is given {spell_shape(asked)}"
    sizes = list(asked)
    if not node.attribute("allowzero", 0):
        for axis, (size, copied) in enumerate(zip(asked, source, strict=False)):
            # A size taken from a shape is 0 only for an empty tensor, where exporters mean it literally.
            if isinstance(size, int) or facts.is_measured(size):
                sizes[axis] = facts.simplify(choose(equal(size, 0), copied, size))
    inferred = [facts.decide(size < 0) for size in sizes]
    for size in sizes:
        facts.require(size >= -1, need)
    facts.require(sum(choose(flag, 1, 0) for flag in inferred) <= 1, need)
    given = graph.settle([choose(flag, 1, size) for flag, size in zip(inferred, sizes, strict=True)])
    missing = _quotient(graph, source, given)
    shape = graph.settle([choose(flag, missing, size) for flag, size in zip(inferred, given, strict=True)])
    left, right = _cancel(source, shape)
    if not same(facts.simplify(product(left) - product(right)), 0):
        facts.require(equal(product(source), product(shape)), need)
    return graph.reshape(node.value(0), shape)


def _quotient(graph: Graph, dividend: Sequence[Size], divisor: Sequence[Size]) -> Size:
    above, below = _cancel(dividend, divisor)
    return graph.facts.simplify(product(above) // most(product(below), 1))


def _cancel(first: Sequence[Size], second: Sequence[Size]) -> tuple[list[Size], list[Size]]:
    """The factors of two products, less those that they share."""
    (number, factors), (other_number, others) = _factorise(first), _factorise(second)
    kept = []
    for factor in factors:
        shared = next((position for position, other in enumerate(others) if same(factor, other)), None)
        if shared is None:
            kept.append(factor)
        else:
            del others[shared]
    common = math.gcd(number, other_number) or 1
    return [*kept, number // common], [*others, other_number // common]


def _factorise(sizes: Sequence[Size]) -> tuple[int, list[Size]]:
    number, factors, waiting = 1, [], list(sizes)
    while waiting:
        size = waiting.pop()
        if isinstance(size, int | tirx.IntImm):
            number *= int(size)
        elif isinstance(size, tirx.Mul):
            waiting += [size.a, size.b]
        else:
            factors.append(size)
    return number, factors[::-1]


@operator("Flatten")
def flatten(node: Node) -> Value:
    shape, axis = node.shape(0), node.attribute("axis", 1)
    if abs(axis) > len(shape):
        raise ModelError(f"names axis {axis} of a tensor of rank {len(shape)}")
    return node.graph.reshape(node.value(0), [product(shape[:axis]), product(shape[axis:])])


@operator("Squeeze")
def squeeze(node: Node) -> Value:
    graph, shape = node.graph, node.shape(0)
    axes = node.sizes(1, "axes", None)
    if not axes:
        need = f"other sizes, as no program of the module suits the rank that {spell_shape(shape)} gives"
        forks = (graph.facts.fork(f"{node.name}[{at}]", equal(size, 1), False, need) for at, size in enumerate(shape))
        return graph.reshape(node.value(0), [size for size, gone in zip(shape, forks, strict=True) if not gone])
    flags = flags_of(graph, axes, len(shape))
    need = f"a size of 1 on the axes that it removes, but is given {spell_shape(shape)}"
    for size, flag in zip(shape, flags, strict=True):
        graph.facts.unify(choose(flag, size, 1), 1, need)
    return graph.reshape(node.value(0), without_flagged(shape, flags, len(axes)))


@operator("Unsqueeze")
def unsqueeze(node: Node) -> Value:
    graph, shape, axes = node.graph, node.shape(0), node.sizes(1, "axes")
    flags = flags_of(graph, axes, len(shape) + len(axes))
    graph.facts.require(equal(sum(choose(flag, 1, 0) for flag in flags), len(axes)), "axes that differ")
    sizes: list[Size] = []
    taken: Size = 0
    for flag in flags:
        sizes.append(choose(flag, 1, select_entry(shape or [1], taken)))
        taken = taken + choose(flag, 0, 1)
    return graph.reshape(node.value(0), sizes)


@operator("Transpose")
def transpose(node: Node) -> Value:
    rank = node.rank(0)
    order = node.attribute("perm", list(reversed(range(rank))))
    if sorted(order) != list(range(rank)):
        raise ModelError(f"has the permutation {order} for a tensor of rank {rank}")
    return node.graph.transpose(node.value(0), order)


@operator("Expand")
def expand(node: Node) -> Value:
    return node.graph.broadcast_to(node.value(0), node.extents(1))


@operator("DepthToSpace", "SpaceToDepth")
def shuffle_pixels(node: Node) -> Value:
    graph, block = node.graph, node.attribute("blocksize")
    depth_first = node.choice("mode", ("DCR", "CRD")) == "DCR"
    if node.rank(0) != 4 or block < 1:
        raise UnsupportedError("needs an input of rank 4 and a positive blocksize")
    batch, channels, height, width = node.shape(0)
    if node.type == "DepthToSpace":
        graph.facts.unify(channels % block**2, 0, f"channels that divide by {block**2}")
        channels //= block**2
        split = [block, block, channels] if depth_first else [channels, block, block]
        split, order = [batch, *split, height, width], [0, 3, 4, 1, 5, 2] if depth_first else [0, 1, 4, 2, 5, 3]
        shape = [batch, channels, height * block, width * block]
    else:
        for length in (height, width):
            graph.facts.unify(length % block, 0, f"an image whose sides divide by {block}")
        split = [batch, channels, height // block, block, width // block, block]
        order = [0, 3, 5, 1, 2, 4] if depth_first else [0, 1, 3, 5, 2, 4]
        shape = [batch, channels * block**2, height // block, width // block]
    return graph.reshape(graph.transpose(graph.reshape(node.value(0), split), order), shape)
