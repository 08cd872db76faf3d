"""Rewrite convolutions and pools that have a cheaper equivalent."""

import math
from dataclasses import fields, replace

from tvm import relax

from sparsec import ir
from sparsec.ops import Convolution, Layer, Linear
from sparsec.ops.windows import SumWindows
from sparsec.passes.geometry import POOLS
from sparsec.passes.graph import Graph, Var, block_pass
from sparsec.passes.shapes import before_swap, float_tensor, reshaped, same_shape, unviewed

_FEW_PIXELS = 16  # would leave a tile's lanes empty


@block_pass
def simplify_convolutions(graph: Graph) -> None:
    for var in graph:
        if layer := graph.spec(var, Convolution):
            _absorb_padding(graph, var, layer)
        if (layer := graph.spec(var, Convolution)) and _sees_whole_image(layer, graph.arguments(var)[0]):
            _as_linear(graph, var, layer)
        if graph.operator(var) in POOLS:
            _reduce_whole_image(graph, var)
        if graph.spec(var, SumWindows):
            _keep_channels_first(graph, graph.arguments(var)[0])


def _absorb_padding(graph: Graph, var: Var, layer: Convolution) -> None:
    """Models from TensorFlow pad in a node of its own, which would copy the image."""
    x, *operands = graph.arguments(var)
    if graph.operator(x) != "nn.pad" or layer.same:
        return
    pad = graph.attributes(x)
    widths = [int(width) for width in pad.pad_width]
    if pad.pad_mode == "constant" and pad.pad_value == 0 and not any(widths[:4]):
        pads = tuple(own + more for own, more in zip(layer.pads, widths[4::2] + widths[5::2], strict=True))
        graph.respecify(var, replace(layer, pads=pads), [graph.arguments(x)[0], *operands])


def _reduce_whole_image(graph: Graph, var: Var) -> None:
    """Older classifiers spell their global pool with a window, and some with one that is far larger than the image."""
    (x,), pool, maximum = graph.arguments(var), graph.attributes(var), "max" in str(graph.operator(var))
    image, pads = ir.shape_of(x)[2:], [int(pad) for pad in pool.padding]
    axes = zip(image, map(int, pool.pool_size), map(int, pool.dilation), pads, strict=False)
    covers = all(isinstance(size, int) and step == 1 and taps - pad >= size > 0 for size, taps, step, pad in axes)
    alone = str(pool.layout).startswith("NC") and same_shape(ir.shape_of(var)[2:], [1] * len(image))
    if covers and alone and (maximum or not pool.count_include_pad or not any(pads)):
        reduce = relax.op.max if maximum else relax.op.mean
        graph.replace(var, reduce(x, list(range(2, x.ty.ndim)), keepdims=True))


def _keep_channels_first(graph: Graph, columns: relax.Expr) -> None:
    """A transposed convolution's product is a linear layer between transpositions, which a 1×1 window spares."""
    columns = unviewed(graph, columns)
    product = before_swap(graph, columns)
    layer = None if product is None else graph.spec(product, Linear)
    if not layer or type(layer) is not Linear or layer.epilogue:
        return
    *leading, outputs, pixels = shape = ir.shape_of(columns)
    few = isinstance(pixels, int) and pixels < _FEW_PIXELS
    if not few and (x := before_swap(graph, graph.arguments(product)[0])) is not None:
        image = reshaped(graph, x, [math.prod(leading), layer.weight.shape[1], pixels], columns)
        own = {field.name: getattr(layer, field.name) for field in fields(Layer)}
        pointwise = Convolution(**own, window=(1,), strides=(1,), dilations=(1,), groups=1, pads=(0, 0))
        result = graph.emit(ir.call(pointwise, [image], float_tensor(math.prod(leading), outputs, pixels)), columns)
        graph.replace(columns, relax.op.reshape(result, shape))


def _sees_whole_image(layer: Convolution, x: relax.Expr) -> bool:
    """As those of a squeeze-and-excite block do. There is one output pixel, so pixels cannot fill the lanes."""
    plain = type(layer) is Convolution and layer.groups == 1 and not layer.same and not any(layer.pads)
    return plain and same_shape(ir.shape_of(x)[2:], layer.window)


def _as_linear(graph: Graph, var: Var, layer: Convolution) -> None:
    batch, outputs, *_ = shape = ir.shape_of(var)
    rows = [
        reshaped(graph, tensor, [batch, math.prod(ir.shape_of(tensor)[1:])], var) for tensor in graph.arguments(var)
    ]
    linear = Linear(**{field.name: getattr(layer, field.name) for field in fields(Layer)})
    graph.replace(var, relax.op.reshape(graph.emit(ir.call(linear, rows, float_tensor(batch, outputs)), var), shape))
