"""Operators that cut tensors apart, join them or extend them."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from tvm import relax, te, tirx

from sparsec.errors import ModelError
from sparsec.frontend.onnx.axes import spread
from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.node import Node, from_front
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import (
    LARGEST,
    all_of,
    any_of,
    choose,
    equal,
    expression,
    least,
    most,
    same,
    spell,
    spell_shape,
    unequal,
)
from sparsec.frontend.onnx.values import (
    LARGEST_FOLDED,
    LONGEST_SYMBOLIC,
    Symbolic,
    Value,
    dense,
    dtype_of,
    is_constant,
    is_sparse,
    sizes_in,
    symbolic,
)
from sparsec.ir import Size


def cut(graph: Graph, value: Value, starts: Sequence[Size], lengths: Sequence[Size], steps: Sequence[Size]) -> Value:
    """A strided part that is known to lie inside the value. Each argument has an entry for every axis."""
    shape, lengths = graph.shape(value), graph.settle(lengths)
    starts, steps = ([graph.shorten(size) for size in sizes] for sizes in (starts, steps))
    axes = [i for i, size in enumerate(shape) if not (same(lengths[i], size) and same(steps[i], 1))]
    if not axes:
        return value
    if not isinstance(value, relax.Expr) and all(isinstance(size, int) for size in (*starts, *lengths, *steps)):
        stops = [start + length * step for start, length, step in zip(starts, lengths, steps, strict=True)]
        index = tuple(
            slice(start, stop if stop >= 0 else None, step) if start != stop else slice(0, 0)
            for start, stop, step in zip(starts, stops, steps, strict=True)
        )
        if isinstance(value, Symbolic):
            return symbolic(value.sizes[index].flat, lengths, value.dtype)
        return value.tocsr()[index].tocoo() if is_sparse(value) and value.ndim == 2 else dense(value)[index]
    tensor = graph.tensor(value)
    if all(same(step, 1) for step in steps) and not any(map(graph.facts.is_measured, (*starts, *lengths))):
        begins = [starts[axis] for axis in axes]
        ends = [graph.facts.simplify(starts[axis] + lengths[axis]) for axis in axes]
        part = relax.op.strided_slice(tensor, axes, begins, ends, [1] * len(axes), assume_inbound=True)
        return graph.conform(graph.emit(part), lengths)
    spans = [(axis, starts[axis], lengths[axis], steps[axis], shape[axis]) for axis in axes]
    if all(isinstance(size, int) for span in spans for size in span) and all(min(span[2:]) > 0 for span in spans):
        limits = [(axis, start, start + (length - 1) * step + 1, step) for axis, start, length, step, _ in spans]
        return graph.conform(graph.emit(relax.op.strided_slice(tensor, *map(list, zip(*limits, strict=True)))), lengths)

    def element(index: list[tirx.Expr], source: te.Tensor, starts: list[Size], steps: list[Size]) -> tirx.Expr:
        return source(*(start + at * step for at, start, step in zip(index, starts, steps, strict=True)))

    return graph.generate("slice", lengths, element, tensor, starts, steps)


def part(graph: Graph, value: Value, axis: int, start: Size, length: Size) -> Value:
    """Along one axis."""
    lengths = graph.shape(value)
    starts: list[Size] = [0] * len(lengths)
    starts[axis], lengths[axis] = start, length
    return cut(graph, value, starts, lengths, [1] * len(lengths))


def row_of(graph: Graph, value: Value, axis: int, place: Size) -> Value:
    shape = graph.shape(value)
    return graph.reshape(part(graph, value, axis, place, 1), shape[:axis] + shape[axis + 1 :])


def flip(graph: Graph, value: Value, axis: int) -> Value:
    shape = graph.shape(value)
    starts = [size - 1 if position == axis else 0 for position, size in enumerate(shape)]
    return cut(graph, value, starts, shape, [-1 if position == axis else 1 for position in range(len(shape))])


@operator("Slice")
def slice_(node: Node) -> Value:
    graph, shape = node.graph, node.shape(0)
    facts, rank = graph.facts, len(shape)
    starts, ends = node.sizes(1, "starts"), node.sizes(2, "ends")
    axes = node.sizes(3, "axes", list(range(len(starts))))
    steps = spread(graph, axes, node.sizes(4, default=[1] * len(starts)), [1] * rank)
    starts, ends = spread(graph, axes, starts, [0] * rank), spread(graph, axes, ends, shape)
    lengths = []
    for axis, (size, step) in enumerate(zip(shape, steps, strict=True)):
        facts.require(unequal(step, 0), "steps other than 0")
        backwards = facts.decide(step < 0)
        last = choose(backwards, size - 1, size)
        starts[axis] = start = _position(graph, starts[axis], size, 0, last)
        end = _position(graph, ends[axis], size, choose(backwards, -1, 0), last)
        distance, pace = choose(backwards, start - end, end - start), most(choose(backwards, -step, step), 1)
        pace = least(pace, LARGEST)
        lengths.append(most((distance + pace - 1) // pace, 0))
    return cut(graph, node.value(0), starts, lengths, steps)


def _position(graph: Graph, index: Size, size: Size, lowest: Size, highest: Size) -> Size:
    """Count a negative index from the end, then clamp it."""
    if isinstance(index, int) and not isinstance(size, int) and abs(index) >= LARGEST:
        return graph.facts.simplify(highest if index > 0 else least(lowest, highest))
    index = choose(graph.facts.decide(index < 0), index + size, index)
    return graph.shorten(least(most(index, lowest), highest))


@operator("Split")
def split(node: Node) -> Value:
    graph, axis, count = node.graph, node.axis(0), len(node.proto.output)
    size = node.shape(0)[axis]
    lengths = node.sizes(1, "split", None)
    if not lengths:
        each = (size + count - 1) // count
        lengths = [each] * (count - 1) + [size - each * (count - 1)]
        if node.opset < 18:
            graph.facts.unify(size % count, 0, f"a size that divides by {count}, but is given {spell(size)}")
    graph.facts.require(len(lengths) == count, f"a length for each of its {count} outputs")
    return pieces(graph, node.value(0), axis, lengths)


def pieces(graph: Graph, value: Value, axis: int, lengths: Sequence[Size]) -> list[Value]:
    size = graph.shape(value)[axis]
    need = f"lengths that add up to {spell(size)}, but is given {spell_shape(lengths)}"
    graph.facts.require(all_of(length >= 0 for length in lengths), need)
    graph.facts.unify(sum(lengths), size, need)
    starts = [0, *accumulate(lengths[:-1])]
    if (
        isinstance(value, relax.Expr)
        and len(starts) > 1
        and all(isinstance(n, int) and n > 0 for n in (*lengths, size))
    ):
        parts = graph.emit(relax.op.split(graph.tensor(value), starts[1:], axis))
        return [graph.emit(relax.TupleGetItem(parts, index)) for index in range(len(starts))]
    return [part(graph, value, axis, start, length) for start, length in zip(starts, lengths, strict=True)]


@operator("Concat")
def concat(node: Node) -> Value:
    return join(node.graph, node.values(), node.attribute("axis"))


def join(graph: Graph, values: Sequence[Value], axis: int) -> Value:
    shapes = [graph.shape(value) for value in values]
    need = f"shapes that agree off axis {axis}, but is given {' and '.join(map(spell_shape, shapes[:4]))}"
    if len({len(shape) for shape in shapes}) > 1 or len({dtype_of(value) for value in values}) > 1:
        raise ModelError("needs inputs of one rank and type")
    axis = from_front(axis, len(shapes[0]))
    values = [value for value, shape in zip(values, shapes, strict=True) if not same(shape[axis], 0)] or values[:1]
    shapes = [graph.shape(value) for value in values]
    if len(values) == 1:
        return values[0]
    agreed = list(shapes[0])
    for shape in shapes[1:]:
        agreed = [size if i == axis else graph.facts.unify(size, shape[i], need) for i, size in enumerate(agreed)]
    if all(map(is_constant, values)):
        return np.concatenate([dense(value) for value in values], axis)
    known = [array for value in values if (array := sizes_in(value)) is not None]
    if len(known) == len(values) and sum(array.size for array in known) <= LONGEST_SYMBOLIC:
        return Symbolic(np.concatenate(known, axis), dtype_of(values[0]))
    tensors = []
    for value in values:
        agreed[axis] = graph.shape(value)[axis]
        tensors.append(graph.conform(graph.tensor(value), [graph.facts.simplify(size) for size in agreed]))
    return graph.emit(relax.op.concat(tensors, axis))


@operator("Tile")
def tile(node: Node) -> Value:
    graph, value, shape, repeats = node.graph, node.value(0), node.shape(0), node.extents(1)
    graph.facts.require(len(repeats) == len(shape), "one count for each axis")
    result = [size * count for size, count in zip(shape, repeats, strict=True)]
    if is_constant(value) and all(isinstance(size, int) for size in result) and math.prod(result) <= LARGEST_FOLDED:
        return np.tile(dense(value), repeats)
    if all(same(size, 1) or same(count, 1) for size, count in zip(shape, repeats, strict=True)):
        return graph.broadcast_to(value, result)
    axes = [(size,) if same(count, 1) else (count, size) for size, count in zip(shape, repeats, strict=True)]
    once = graph.reshape(graph.tensor(value), [size for axis in axes for size in (1, axis[-1])[-len(axis) :]])
    return graph.reshape(graph.broadcast_to(once, [size for axis in axes for size in axis]), result)


@operator("Pad")
def pad(node: Node) -> Value:
    graph, rank = node.graph, node.rank(0)
    pads, axes = node.sizes(1, "pads"), node.sizes(3, default=list(range(rank)))
    before, after = (spread(graph, axes, side, [0] * rank) for side in (pads[: len(axes)], pads[len(axes) :]))
    filler = node.optional(2, np.array(node.attribute("value", 0.0), node.dtype(0)))
    if same(math.prod(graph.shape(filler)), 0):
        filler = np.zeros((), node.dtype(0))
    graph.facts.unify(math.prod(graph.shape(filler)), 1, "a single value to pad with")
    mode = node.choice("mode", ("constant", "reflect", "edge", "wrap"))
    return padded(graph, node.value(0), before, after, mode, graph.reshape(filler, []))


def padded(
    graph: Graph, value: Value, before: Sequence[Size], after: Sequence[Size], mode: str, filler: Value
) -> Value:
    """A negative pad crops, and does so first."""
    facts, shape = graph.facts, graph.shape(value)
    kept = [size + least(low, 0) + least(high, 0) for size, low, high in zip(shape, before, after, strict=True)]
    facts.require(all_of(size >= 0 for size in kept), "pads that crop no more than there is")
    value = cut(graph, value, [most(-low, 0) for low in before], kept, [1] * len(shape))
    before, after = (graph.settle([most(size, 0) for size in side]) for side in (before, after))
    axes = [axis for axis in range(len(shape)) if not (same(before[axis], 0) and same(after[axis], 0))]
    if not axes:
        return value
    shape = graph.shape(value)
    if mode != "constant":
        fine = (any_of([shape[axis] >= 1, equal(before[axis] + after[axis], 0)]) for axis in axes)
        facts.require(all_of(fine), "something to repeat on the axes that it pads")
    result = graph.settle([sum(sizes) for sizes in zip(shape, before, after, strict=True)])
    fixed = all(isinstance(size, int) for size in (*before, *after))
    if is_constant(value) and is_constant(filler) and fixed and math.prod(result) <= LARGEST_FOLDED:
        extra = {"constant_values": dense(filler)} if mode == "constant" else {}
        return np.pad(dense(value), list(zip(before, after, strict=True)), mode, **extra)  # type: ignore[call-overload]
    if fixed and mode == "constant" and is_constant(filler) and filler.dtype == np.float32 and not dense(filler).any():
        widths = [size for pair in zip(before, after, strict=True) for size in pair]  # a convolution can absorb these
        return graph.conform(graph.emit(relax.op.nn.pad(graph.tensor(value), widths)), result)

    def repeated(index: list[tirx.Expr], low: tirx.Expr, size: tirx.Expr) -> tirx.Expr:
        return _folded(index[0] - low, size, mode)

    def element(
        index: list[tirx.Expr], source: te.Tensor, before: list[Size], filler: te.Tensor, *tables: te.Tensor
    ) -> tirx.Expr:
        places = [at - low for at, low in zip(index, before, strict=True)]

        def entry(doubtful: Sequence[int]) -> tirx.Expr:
            if mode == "constant" and doubtful:
                inside = all_of(test for i in doubtful for test in (places[i] >= 0, places[i] < source.shape[i]))
                return tirx.if_then_else(inside, source(*places), filler())
            return source(*(tables[axes.index(i)](index[i]) if i in doubtful else at for i, at in enumerate(places)))

        if axes[-1] < len(index) - 1:
            return entry(axes)
        middle = tirx.And(before[-1] <= index[-1], index[-1] < before[-1] + source.shape[-1])  # a plain copy
        return tirx.if_then_else(middle, entry(axes[:-1]), filler() if mode == "constant" else entry(axes))

    tables = [  # the place that each one along an axis repeats
        graph.generate("places", [result[axis]], repeated, expression(before[axis]), expression(shape[axis]))
        for axis in axes * (mode != "constant")
    ]
    return graph.generate("pad", result, element, graph.tensor(value), before, graph.tensor(filler), *tables)


def _folded(at: tirx.Expr, size: tirx.Expr, mode: str) -> tirx.Expr:
    """The place inside an axis that a place in its padding repeats."""
    if mode == "edge":
        return tirx.min(tirx.max(at, expression(0)), size - 1)
    if mode == "wrap":
        return at % tirx.max(size, 1)
    period, distance = tirx.max(2 * size - 2, expression(1)), tirx.max(at, -at)
    phase = distance % period
    return tirx.min(phase, period - phase)
