"""Convolutions."""

from collections.abc import Sequence

import numpy as np
from tvm import relax

from sparsec import ir
from sparsec.errors import ModelError, UnsupportedError
from sparsec.frontend.onnx import weights
from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.operators.products import multiply
from sparsec.frontend.onnx.operators.slicing import padded
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import all_of, equal, expression, most, product, spell_shape
from sparsec.frontend.onnx.values import Value, dtype_of
from sparsec.frontend.onnx.windows import convolution_window, padding_mode, steps_of
from sparsec.ir import Size
from sparsec.ops.weights import Convolve
from sparsec.ops.windows import SumWindows


@operator("Conv")
def conv(node: Node) -> Value:
    weight = node.value(1)
    return with_bias(
        node, convolve(node, node.value(0), weights.stored(node, 1, weight) if weights.is_weight(weight) else weight)
    )


def convolve(node: Node, value: Value, weight: Value) -> Value:
    """With the node's attributes, which are those of Conv, and without a bias."""
    graph, groups = node.graph, node.attribute("group", 1)
    window, value = convolution_window(node, value, graph.shape(weight))
    graph.facts.require(dtype_of(value) == dtype_of(weight), "an input and a weight of one type")
    rank, pads, shape = len(window.sizes), window.pads, [graph.shape(value)[0], graph.shape(weight)[0], *window.output]
    if rank > 3 or not all(isinstance(size, int) and size > 0 for size in window.output):
        if weights.is_stored(graph, weight) and dtype_of(weight) == "float32":
            fixed = all(isinstance(pad, int) for pad in pads)
            same = None if fixed else padding_mode(node).removeprefix("SAME_").lower()
            spec = Convolve(window.strides, window.dilations, groups, pads if fixed else (0,) * len(pads), same)
            kind = relax.TensorType([expression(size) for size in graph.settle(shape)], "float32")
            return graph.emit(ir.call(spec, [graph.tensor(value), weight], kind))
        if rank > 3:
            raise UnsupportedError("has more than three image dimensions and a weight that is not constant")
    if not weights.is_stored(graph, weight) or not all(isinstance(pad, int) for pad in pads):
        zero = np.zeros((), dtype_of(value))
        value, pads = padded(graph, value, [0, 0, *pads[:rank]], [0, 0, *pads[rank:]], "constant", zero), (0,)
    plain = getattr(relax.op.nn, f"conv{rank}d")
    result = plain(graph.tensor(value), graph.tensor(weight), window.strides, pads, window.dilations, groups)
    return graph.conform(graph.emit(result), shape)


def with_bias(node: Node, result: Value, index: int = 2) -> Value:
    """Add the node's optional input of this index to each channel."""
    if not node.has(index):
        return result
    graph, shape = node.graph, node.graph.shape(result)
    graph.facts.unify(product(node.shape(index)), shape[1], "one bias for each output channel")
    return graph.apply("add", result, graph.reshape(node.value(index), [shape[1]] + [1] * (len(shape) - 2)))


@operator("ConvTranspose")
def conv_transpose(node: Node) -> Value:
    """A matrix product gives each pixel's contribution to its window, and the windows are then summed."""
    graph, groups = node.graph, node.attribute("group", 1)
    if node.rank(0) != node.rank(1) or node.rank(0) < 3 or groups < 1:
        raise ModelError(f"has a weight of {spell_shape(node.shape(1))} for an input of {spell_shape(node.shape(0))}")
    (batch, channels, *image), (inputs, outputs, *window) = node.shape(0), node.shape(1)
    rank = len(image)
    channels = graph.facts.unify(channels, inputs, "as many input channels as its weight has")
    graph.facts.unify(channels % groups, 0, f"input channels that divide into {groups} groups")
    graph.facts.require(all(isinstance(size, int) for size in window), "a kernel of fixed size")
    strides, dilations, pads = steps_of(node, rank)
    extra, mode = node.attribute("output_padding", [0] * rank), padding_mode(node)
    full = [
        s * (n - 1) + e + (w - 1) * d + 1
        for s, n, e, w, d in zip(strides, image, extra, window, dilations, strict=True)
    ]
    size = node.attribute("output_shape", [])[-rank:]
    if not size and mode.startswith("SAME"):
        size = [length * stride for length, stride in zip(image, strides, strict=True)]
    if size:
        totals = [graph.facts.simplify(most(whole - kept, 0)) for whole, kept in zip(full, size, strict=True)]
        before = [total // 2 if mode == "SAME_UPPER" else total - total // 2 for total in totals]
    else:
        before = pads[:rank]
        size = [whole - low - high for whole, low, high in zip(full, before, pads[rank:], strict=True)]
    graph.facts.require(all_of(length >= 0 for length in size), "pads that are smaller than its output")

    kernel = graph.reshape(node.value(1), [groups, channels // groups, outputs * product(window)])
    pixels = graph.reshape(node.value(0), [batch, groups, channels // groups, product(image)])
    columns = _by_groups(node, graph.transpose(kernel, [0, 2, 1]), pixels)
    columns = graph.reshape(columns, [batch, groups * outputs, *window, *image])
    return with_bias(node, _sum_windows(graph, columns, size, strides, dilations, before))


def _by_groups(node: Node, kernel: Value, pixels: Value) -> Value:
    """[groups, outputs, inputs] times [batch, groups, inputs, pixels]. Several groups are one layer, as a 1×1 Conv."""
    graph = node.graph
    (batch, groups, inputs, count), outputs = graph.shape(pixels), graph.shape(kernel)[1]
    if groups == 1 or not weights.is_weight(kernel) or {dtype_of(kernel), dtype_of(pixels)} != {"float32"}:
        return multiply(node, kernel, pixels, inputs=(1, 0))
    image = graph.tensor(graph.reshape(pixels, [batch, groups * inputs, count]))
    weight = weights.stored(node, 1, kernel, shape=(groups * outputs, inputs, 1))
    kind = relax.TensorType([expression(size) for size in graph.settle([batch, groups * outputs, count])], "float32")
    return graph.emit(ir.call(Convolve((1,), (1,), int(groups), (0, 0)), [image, weight], kind))


@operator("Col2Im")
def columns_to_image(node: Node) -> Value:
    graph, size, window = node.graph, node.extents(1), node.extents(2)
    rank = len(size)
    strides, dilations, pads = steps_of(node, rank)
    batch, rows, count = node.shape(0)
    graph.facts.require(all_of(length >= 1 for length in window), "a block that is not empty")
    spans = [(length - 1) * dilation + 1 for length, dilation in zip(window, dilations, strict=True)]
    places = [(size[i] + pads[i] + pads[rank + i] - spans[i]) // strides[i] + 1 for i in range(rank)]
    fits = [equal(rows % product(window), 0), equal(count, product(places)), *(place >= 0 for place in places)]
    graph.facts.require(all_of(fits), "columns that suit its image_shape and block_shape")
    columns = graph.reshape(node.value(0), [batch, rows // product(window), *window, *places])
    return _sum_windows(graph, columns, size, strides, dilations, pads[:rank])


def _sum_windows(
    graph: Graph,
    columns: Value,
    size: Sequence[Size],
    strides: Sequence[int],
    dilations: Sequence[int],
    before: Sequence[Size],
) -> Value:
    """From [batch, channels, *window, *places] to [batch, channels, *size]."""
    columns = graph.tensor(columns)
    kind = relax.TensorType(
        [expression(n) for n in graph.settle([*graph.shape(columns)[:2], *size])], dtype_of(columns)
    )
    return graph.emit(ir.call(SumWindows(tuple(strides), tuple(dilations)), [columns, *map(expression, before)], kind))
