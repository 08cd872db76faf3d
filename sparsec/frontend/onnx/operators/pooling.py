"""Pools. The plain ones are Relax's, for which there are image kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from tvm import relax, te, tirx

from sparsec.errors import UnsupportedError
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import all_of, any_of, choose, equal, expression, product, same
from sparsec.frontend.onnx.values import Value, is_float
from sparsec.frontend.onnx.windows import Window, slide, steps_of
from sparsec.ir import Size


@operator("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(node: Node) -> Value:
    axes = np.arange(2, node.rank(0))

    def reduce(op_type: str, value: Value) -> Value:
        return node.convert(op_type, value, axes, noop_with_empty_axes=1)

    if node.type == "GlobalLpPool":
        return _norm(node, lambda powers: reduce("ReduceSum", powers))
    return reduce("ReduceMax" if node.type == "GlobalMaxPool" else "ReduceMean", node.value(0))


@operator("MaxPool")
def max_pool(node: Node) -> Value:
    window = _rounded_down(_window(node), node.shape(0)[2:])
    if _is_plain(node, window):
        largest = _relax_pool(node, "max", window, node.value(0))
    else:
        lowest = -np.inf if is_float(node.value(0)) else int(np.iinfo(node.dtype(0)).min)
        largest = _reduce(node, window, te.max, tirx.const(lowest, node.dtype(0)), node.tensor(0))
    return largest, _places(node, window, largest) if node.wants(1) else None


@operator("AveragePool")
def average_pool(node: Node) -> Value:
    graph, window, with_pads = node.graph, _window(node), bool(node.attribute("count_include_pad", 0))
    with_pads &= not all(same(pad, 0) for pad in window.pads) or max(window.dilations) > 1
    window = window if with_pads else _rounded_down(window, node.shape(0)[2:])
    if _is_plain(node, window) and max(window.dilations) == 1:
        return _relax_pool(node, "avg", window, node.value(0), count_include_pad=with_pads)
    rank, image = len(window.sizes), node.shape(0)[2:]
    counted, inner = image, window
    if with_pads and window.overhangs and max(window.dilations) > 1:
        raise UnsupportedError(
            "has dilations, ceil_mode and count_include_pad together, on which ONNX's tests and onnxruntime disagree"
        )
    if with_pads:
        counted = [sum(sizes) for sizes in zip(image, window.pads[:rank], window.pads[rank:], strict=True)]
        inner = Window(window.sizes, window.strides, window.dilations, (0,) * 2 * rank, window.output, True)
    ones = graph.broadcast_to(np.ones((), node.dtype(0)), [1, 1, *counted])
    return graph.apply("divide", _sum(node, window, node.value(0)), _sum(node, inner, ones))


@operator("LpPool")
def lp_pool(node: Node) -> Value:
    return _norm(node, lambda powers: _sum(node, _window(node), powers))


@operator("MaxUnpool")
def max_unpool(node: Node) -> Value:
    graph, shape, sizes = node.graph, node.shape(0), node.attribute("kernel_shape")
    strides, _, pads = steps_of(node, len(sizes))
    image = [(n - 1) * strides[i] + sizes[i] - pads[i] - pads[len(sizes) + i] for i, n in enumerate(shape[2:])]
    result = node.extents(2) if node.has(2) else shape[:2] + image
    zeros = graph.broadcast_to(np.zeros((), node.dtype(0)), [product(result)])
    values, places = (graph.reshape(graph.expect(node.value(i), shape, "indices"), [product(shape)]) for i in (0, 1))
    return graph.reshape(node.convert("ScatterElements", zeros, places, values), result)


def _norm(node: Node, total: Callable[[Value], Value]) -> Value:
    graph, order = node.graph, node.attribute("p", 2)
    return graph.apply("power", total(graph.apply("power", graph.apply("abs", node.value(0)), order)), 1 / order)


def _window(node: Node) -> Window:
    return slide(node, node.shape(0)[2:], node.attribute("kernel_shape"))


def _rounded_down(window: Window, image: Sequence[Size]) -> Window:
    """The same positions without ceil_mode, by more padding at the ends. For a dynamic size, not if a window
    could lie wholly in that."""
    rank = len(window.sizes)
    if not window.overhangs:
        return window
    if all(isinstance(size, int) for size in (*image, *window.output, *window.pads)):
        axes = zip(image, window.output, window.sizes, window.strides, window.dilations, window.pads, strict=False)
        needed = (
            (count - 1) * stride + (taps - 1) * step + 1 - size - pad for size, count, taps, stride, step, pad in axes
        )
        return replace(window, pads=(*window.pads[:rank], *(max(end, 0) for end in needed)), overhangs=False)
    ends = [pad + stride - 1 for pad, stride in zip(window.pads[rank:], window.strides, strict=True)]
    if any(end > (size - 1) * step for end, size, step in zip(ends, window.sizes, window.dilations, strict=True)):
        return window
    return replace(window, pads=(*window.pads[:rank], *ends), overhangs=False)


def _is_plain(node: Node, window: Window) -> bool:
    fixed = all(isinstance(pad, int) for pad in window.pads)
    return fixed and not window.overhangs and len(window.sizes) <= 3 and node.dtype(0) == "float32"


def _relax_pool(node: Node, kind: str, window: Window, value: Value, **more: bool) -> relax.Expr:
    graph, pool = node.graph, getattr(relax.op.nn, f"{kind}_pool{len(window.sizes)}d")
    result = graph.emit(pool(graph.tensor(value), window.sizes, window.strides, window.pads, window.dilations, **more))
    return graph.conform(result, [*graph.shape(value)[:2], *window.output])


def _taps(
    window: Window, index: Sequence[tirx.Expr], source: te.Tensor, pads: Sequence[Size]
) -> tuple[list, list, tirx.Expr]:
    """The reduction axes, the place that they read, and whether that lies in the image."""
    taps = [te.reduce_axis((0, expression(size))) for size in window.sizes]
    place = [index[2 + i] * window.strides[i] + tap.var * window.dilations[i] - pads[i] for i, tap in enumerate(taps)]
    return taps, place, all_of(test for i, at in enumerate(place) for test in (at >= 0, at < source.shape[2 + i]))


def _reduce(node: Node, window: Window, reducer: Callable, outside: tirx.Expr, tensor: relax.Expr) -> relax.Expr:
    def element(index: list[tirx.Expr], source: te.Tensor, pads: list[Size]) -> tirx.Expr:
        taps, place, inside = _taps(window, index, source, pads)
        return reducer(tirx.if_then_else(inside, source(*index[:2], *place), outside), axis=taps)

    shape = [*node.graph.shape(tensor)[:2], *window.output]
    return node.graph.generate("pool", shape, element, tensor, list(window.pads))


def _sum(node: Node, window: Window, value: Value) -> Value:
    rounded = _rounded_down(window, node.graph.shape(value)[2:])
    if _is_plain(node, rounded) and max(window.dilations) == 1:
        mean = _relax_pool(node, "avg", rounded, value, count_include_pad=True)
        return node.graph.apply("multiply", mean, float(product(window.sizes)))
    return _reduce(node, window, te.sum, tirx.const(0, node.dtype(0)), node.graph.tensor(value))


def _places(node: Node, window: Window, largest: relax.Expr) -> relax.Expr:
    """The flat index of each window's first maximum."""
    graph, shape = node.graph, node.shape(0)

    def element(index: list[tirx.Expr], source: te.Tensor, best: te.Tensor, pads: list[Size]) -> tirx.Expr:
        taps, place, inside = _taps(window, index, source, pads)
        flat = index[0]
        for at, size in zip([index[1], *place], source.shape[1:], strict=True):
            flat = flat * size + at
        entry, never = source(*index[:2], *place), tirx.max_value("int64")
        found = choose(any_of([equal(entry, best(*index)), tirx.isnan(entry)]), flat, never)
        return te.min(tirx.if_then_else(inside, found, never), axis=taps)

    def column_major(index: list[tirx.Expr], places: te.Tensor, image: list[Size]) -> tirx.Expr:
        rest, flat = places(*index), expression(0)
        for size in reversed(image):
            rest, flat = rest // size, flat * size + rest % size
        return rest * product(image) + flat

    places = graph.generate("pool_places", graph.shape(largest), element, node.tensor(0), largest, list(window.pads))
    if node.attribute("storage_order", 0):
        return graph.generate("column_major", graph.shape(largest), column_major, places, shape[2:])
    return places
