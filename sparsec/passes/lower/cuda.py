"""Pack the weights, and turn layers, chains and attention into calls of their CUDA functions."""

import math
from dataclasses import replace
from typing import cast

import tvm
from tvm import relax

from sparsec import ir, progress
from sparsec.costs.gpu import Recipe
from sparsec.epilogues.step import step_constants
from sparsec.ir import Size
from sparsec.ops import Chain, Convolution, Layer
from sparsec.ops.attention import Attention
from sparsec.passes.geometry import leading_pads
from sparsec.passes.graph import Graph, Var, graph_pass
from sparsec.passes.lower.kernel_calls import bind_kernel
from sparsec.passes.shapes import features_of, simplified, tokens_of, ungrouped
from sparsec.passes.slices import sliced_axis
from sparsec.schedules.cuda.access import Window
from sparsec.schedules.cuda.attention import attention_function
from sparsec.schedules.cuda.chain import chain_function
from sparsec.schedules.cuda.layer import Product, layer_function


def lower_for_gpu() -> tvm.transform.Pass:
    def rewrite(graph: Graph) -> None:
        variables = list(graph)
        for done, var in enumerate(variables):
            if layer := graph.spec(var, Layer):
                progress.report("packing weights", done, len(variables))
                _lower_layer(graph, var, layer)
            elif chain := graph.spec(var, Chain):
                tensors = graph.arguments(var)
                dtypes = [ir.dtype_of(tensor) for tensor in tensors]
                function = chain_function(chain.epilogue, cast(int, ir.shape_of(var)[-1]), dtypes, ir.dtype_of(var))
                bind_kernel(
                    graph, var, function, [*tensors, *map(ir.constant, step_constants(chain.epilogue)), tokens_of(var)]
                )
            elif attention := graph.spec(var, Attention):
                _lower_attention(graph, var, attention)

    return graph_pass("LowerForGpu", rewrite)


def _lower_layer(graph: Graph, var: Var, layer: Layer) -> None:
    recipe, tensors = cast(Recipe, layer.format), graph.arguments(var)
    window, tokens, open_sizes = None, tokens_of(var), list[Size]()
    if isinstance(layer, Convolution):
        window, open_sizes = _window(layer, tensors[0], var)
        tokens = simplified(math.prod([ir.shape_of(var)[0], *ir.shape_of(var)[2:]]))
    dtypes = tuple(ir.dtype_of(tensor) for tensor in tensors)
    product = Product(*layer.weight.shape, layer.epilogue, dtypes, ir.dtype_of(var), window)
    arrays = recipe.stored.pack(layer.weight)
    arguments = [*tensors, *map(ir.constant, [*step_constants(layer.epilogue), *arrays.values()])]
    arguments += [recipe.stored.extent(arrays), tokens, *open_sizes]
    function = layer_function(product, recipe.dispatch, arrays)
    bind_kernel(graph, var, function, arguments, (layer.origin.name, *layer.merged))


def _window(layer: Convolution, x: relax.Expr, y: relax.Expr) -> tuple[Window, list[Size]]:
    """With the sizes that it leaves open, in order."""
    image, result, pads = ir.shape_of(x)[2:], ir.shape_of(y)[2:], leading_pads(layer, x, y)
    fixed = [tuple(size if isinstance(size, int) else None for size in sizes) for sizes in (image, result, pads)]
    window = Window(layer.window, layer.strides, layer.dilations, layer.groups, *fixed)
    return window, [size for size in (*image, *result, *pads) if not isinstance(size, int)]


def _lower_attention(graph: Graph, var: Var, spec: Attention) -> None:
    """An operand that is a part of a merged layer's result is read where it lies."""
    arguments, operands = graph.arguments(var), list(spec.operands)
    queries, keys = (ir.shape_of(arguments[at])[-2] for at in (0, 1))
    for at, heads in enumerate(operands):
        part = sliced_axis(graph, ungrouped(graph, arguments[at])) if heads.layout == "tokens" else None
        if part and part.axis == part.source.ty.ndim - 1 and (features := features_of(part.source)):
            arguments[at], operands[at] = part.source, replace(heads, features=features, start=heads.start + part.start)
    function = attention_function(replace(spec, query=operands[0], key=operands[1], value=operands[2]))
    mask_sizes = ir.shape_of(arguments[-1])[:3] if spec.masked else []
    bind_kernel(graph, var, function, [*arguments, ir.shape_of(var)[0], queries, keys, *mask_sizes])
