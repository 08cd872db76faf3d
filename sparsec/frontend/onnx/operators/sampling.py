"""RoiAlign and DeformConv, which read an image between its pixels."""

import functools
import math
from operator import add

import numpy as np
from tvm import te, tirx

from sparsec.errors import ModelError
from sparsec.frontend.onnx import interpolation
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.operators.creation import count_up
from sparsec.frontend.onnx.operators.slicing import row_of
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import product, spell_shape
from sparsec.frontend.onnx.terms import Term
from sparsec.frontend.onnx.values import Value
from sparsec.frontend.onnx.windows import convolution_window
from sparsec.ir import Size


@operator("RoiAlign")
def roi_align(node: Node) -> Value:
    """Channels go last, so that each sample is a run of memory."""
    graph = node.graph
    if (node.rank(0), node.rank(1)) != (4, 2):
        raise ModelError(f"has regions of {spell_shape(node.shape(1))} for an image of {spell_shape(node.shape(0))}")
    (batch, channels, *image), count = node.shape(0), node.shape(1)[0]
    owners = node.convert("Gather", count_up(graph, batch), graph.expect(node.value(2), [count], "batch indices"))
    regions = graph.expect(node.value(1), [count, 4], "regions")
    bins = [node.attribute(name, 1) for name in ("output_height", "output_width")]
    tables = []
    for side, size, columns in zip(bins, image, ((1, 3), (0, 2)), strict=True):
        start, end = (Term(graph, row_of(graph, regions, 1, column)).reshape([count, 1]) for column in columns)
        tables += _region_taps(node, start, end, side, size)

    def element(index: list[tirx.Expr], source: te.Tensor, owners: te.Tensor, *tables: te.Tensor) -> tirx.Expr:
        region, *bin_, channel = index
        taps = [te.reduce_axis((0, places.shape[0])) for places in tables[::2]]
        y, down, x, across = (table(taps[at // 2].var, region, bin_[at // 2]) for at, table in enumerate(tables))
        return (te.sum if _averages(node) else te.max)(down * across * source(owners(region), y, x, channel), axis=taps)

    values = [graph.transpose(node.value(0), [0, 2, 3, 1]), owners, *(table.value for table in tables)]
    pooled = graph.generate("roi_align", graph.settle([count, *bins, channels]), element, *map(graph.tensor, values))
    return graph.transpose(pooled, [0, 3, 1, 2])


def _averages(node: Node) -> bool:
    return node.choice("mode", ("avg", "max")) == "avg"


def _region_taps(node: Node, start: Term, end: Term, bins: int, size: Size) -> list[Term]:
    """Places and weights along one axis, as [taps, regions, bins]. Each region gets as many as the largest needs."""
    graph, dtype, count = node.graph, node.dtype(0), start.shape[0]
    graph.facts.require(size >= 1, "an image that is not empty")
    centred = node.opset >= 16 and (
        node.choice("coordinate_transformation_mode", ("half_pixel", "output_half_pixel")) == "half_pixel"
    )
    start, end = (edge * node.attribute("spatial_scale", 1.0) - 0.5 * centred for edge in (start, end))
    width = (end - start if centred else (end - start).apply("maximum", 1)) / bins
    most: Size = node.attribute("sampling_ratio", 0)
    if most > 0:
        samples = Term.of_size(graph, most, dtype)
    else:
        samples = (width > 0).choose(width.apply("ceil"), 0)
        largest = Term(graph, node.convert("ReduceMax", samples.value, keepdims=0)).clip(1, 2**31).cast("int64")
        (most,) = graph.measure(graph.tensor(largest.reshape([1]).value))
    numbers = Term(graph, count_up(graph, most)).cast(dtype).reshape([most, 1, 1])
    divisor = samples.apply("maximum", 1)
    within = (numbers.apply("minimum", divisor - 1) + 0.5) * width / divisor  # spare samples repeat the last
    coordinates = start + Term(graph, np.arange(bins, dtype=dtype)) * width + within
    extent = Term.of_size(graph, size, dtype)
    counted = (coordinates >= -1) & (coordinates <= extent) & ((numbers < samples) if _averages(node) else samples > 0)
    taps = interpolation.surround(coordinates.clip(0, extent - 1), "linear", 1, 0)
    weights = counted.choose(taps.weights / divisor if _averages(node) else taps.weights, 0)
    return [table.reshape([2 * most, count, bins]) for table in (interpolation.clamped(taps.places, size), weights)]


@operator("DeformConv")
def deformable_convolution(node: Node) -> Value:
    """The samples are gathered, and then go through a pointwise convolution, which is a layer like any other."""
    graph, groups = node.graph, node.attribute("offset_group", 1)
    window, value = convolution_window(node, node.value(0), node.shape(1))
    batch, channels, *image = graph.shape(value)
    rank, taps, output = len(image), math.prod(window.sizes), window.output
    graph.facts.require(groups > 0, "at least one offset group")
    graph.facts.unify(channels % groups, 0, f"input channels that divide into {groups} offset groups")
    offsets = graph.expect(node.value(2), [batch, groups * taps * rank, *output], "offsets")
    offsets = graph.reshape(offsets, [batch, groups, taps, rank, *output])
    shape = [batch, groups, taps, *output]
    places, weights = Term(graph, np.array(0)), Term(graph, np.ones((), node.dtype(0)))
    if node.has(4):
        weights = Term(graph, graph.expect(node.value(4), [batch, groups * taps, *output], "a mask")).reshape(shape)
    for axis, size in enumerate(image):
        graph.facts.require(size >= 1, "an image that is not empty")
        starts = Term(graph, count_up(graph, output[axis])).reshape([output[axis], *[1] * (rank - 1 - axis)])
        inner = np.indices(window.sizes)[axis].reshape(taps, *[1] * rank) * window.dilations[axis] - window.pads[axis]
        coordinates = (starts * window.strides[axis] + inner).cast(node.dtype(0)) + row_of(graph, offsets, 3, axis)
        around = interpolation.surround(coordinates, "linear", 1, 0)
        apart = [2, *[1] * axis, *shape]  # each axis doubles the corners
        place = interpolation.clamped(around.places, size).reshape(apart)
        places = places * Term.of_size(graph, size, "int64") + place
        weights *= interpolation.inside(around.places, size).choose(around.weights, 0).reshape(apart)

    def element(index: list[tirx.Expr], source: te.Tensor, places: te.Tensor, weights: te.Tensor) -> tirx.Expr:
        corners = [(corner, *index[:2], *index[3:]) for corner in range(2**rank)]
        return functools.reduce(add, (source(*index[:3], places(*at)) * weights(*at) for at in corners))

    each, pixels = graph.settle([channels // groups, product(output)])
    values = [graph.reshape(value, [batch, groups, each, product(image)])]
    values += [table.reshape([2**rank, batch, groups, taps, pixels]).value for table in (places, weights)]
    columns = graph.generate("deform", [batch, groups, each, taps, pixels], element, *map(graph.tensor, values))
    outputs, inputs = node.shape(1)[:2]
    result = node.convert(
        "Conv",
        graph.reshape(columns, [batch, channels * taps, pixels]),
        graph.reshape(node.value(1), [outputs, inputs * taps, 1]),
        node.optional(3),
        group=node.attribute("group", 1),
    )
    return graph.reshape(result, [batch, outputs, *output])
