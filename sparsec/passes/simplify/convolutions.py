"""Rewrite convolutions and pools that have a cheaper equivalent."""

import math
from dataclasses import fields, replace

import tvm
from tvm import relax

from sparsec import ir
from sparsec.ops import Convolution, Layer, Linear
from sparsec.passes.geometry import POOLS
from sparsec.passes.graph import Graph, Var, graph_pass
from sparsec.passes.shapes import float_tensor, reshaped, same_shape


def simplify_convolutions() -> tvm.transform.Pass:
    def rewrite(graph: Graph) -> None:
        for var in graph:
            if layer := graph.spec(var, Convolution):
                _absorb_padding(graph, var, layer)
            if (layer := graph.spec(var, Convolution)) and _sees_whole_image(layer, graph.arguments(var)[0]):
                _as_linear(graph, var, layer)
            if graph.operator(var) in POOLS:
                _reduce_whole_image(graph, var)

    return graph_pass("SimplifyConvolutions", rewrite)


def _absorb_padding(graph: Graph, var: Var, layer: Convolution) -> None:
    """Models from TensorFlow pad in a node of its own, which would copy the image."""
    x, *operands = graph.arguments(var)
    if graph.operator(x) != "nn.pad" or layer.same:
        return
    pad = graph.attributes(x)
    widths = [int(width) for width in pad.pad_width]
    if pad.pad_mode == "constant" and pad.pad_value == 0 and not any(widths[:4]):
        pads = tuple(own + more for own, more in zip(layer.pads, widths[4::2] + widths[5::2], strict=True))
        graph.replace(var, ir.call(replace(layer, pads=pads), [graph.arguments(x)[0], *operands], var.ty))


def _reduce_whole_image(graph: Graph, var: Var) -> None:
    """Older classifiers spell their global pool with a window."""
    (x,), pool = graph.arguments(var), graph.attributes(var)
    if not any(map(int, pool.padding)) and same_shape(ir.shape_of(x)[2:], [int(size) for size in pool.pool_size]):
        reduce = relax.op.max if "max" in str(graph.operator(var)) else relax.op.mean
        graph.replace(var, reduce(x, list(range(2, x.ty.ndim)), keepdims=True))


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
