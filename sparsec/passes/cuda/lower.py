"""Pack the weights, and turn layers, chains and attention into calls of their CUDA functions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import tvm
from tvm import relax, tirx

from sparsec import ir, progress
from sparsec.costs.gpu import Recipe
from sparsec.epilogues import Step
from sparsec.ir import Size
from sparsec.ops import Chain, Convolution, Layer
from sparsec.ops.attention import Attention
from sparsec.passes.graph import Graph, Var, graph_pass
from sparsec.passes.lower_panels import bind_kernel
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
                bind_kernel(graph, var, function, [*tensors, *_constants(chain.epilogue), tokens_of(var)])
            elif attention := graph.spec(var, Attention):
                _lower_attention(graph, var, attention)

    return graph_pass("LowerForGpu", rewrite)


def _lower_layer(graph: Graph, var: Var, layer: Layer) -> None:
    recipe, tensors = cast(Recipe, layer.format), graph.arguments(var)
    window, tokens, open_sizes = None, tokens_of(var), list[Size]()
    if isinstance(layer, Convolution):
        window, open_sizes = _window(layer, ir.shape_of(tensors[0])[2:], ir.shape_of(var)[2:])
        tokens = simplified(math.prod([ir.shape_of(var)[0], *ir.shape_of(var)[2:]]))
    dtypes = tuple(ir.dtype_of(tensor) for tensor in tensors)
    product = Product(*layer.weight.shape, layer.epilogue, dtypes, ir.dtype_of(var), window)
    arrays = recipe.stored.pack(layer.weight)
    arguments = [*tensors, *_constants(layer.epilogue), *map(ir.constant, arrays.values())]
    arguments += [recipe.stored.extent(arrays), tokens, *open_sizes]
    function = layer_function(product, recipe.dispatch, arrays)
    bind_kernel(graph, var, function, arguments, (layer.origin.name, *layer.merged))


def _constants(steps: Sequence[Step]) -> list[relax.Expr]:
    return [ir.constant(np.asarray(values, np.float32)) for step in steps for values in step.constants]


def _window(layer: Convolution, image: Sequence[Any], result: Sequence[Any]) -> tuple[Window, list[Size]]:
    """With the sizes that it leaves open, in order."""
    pads: list[Any] = list(layer.pads[: len(image)])
    for axis in range(len(image) if layer.same else 0):
        reach = (result[axis] - 1) * layer.strides[axis] + (layer.window[axis] - 1) * layer.dilations[axis] + 1
        total = tirx.max(tirx.const(0, "int64") + reach - image[axis], 0)
        pads[axis] = simplified((total + int(layer.same == "lower")) // 2)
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
