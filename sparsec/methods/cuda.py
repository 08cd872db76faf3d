"""Layers, chains and attention on a GPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

from tvm import relax

from sparsec import ir
from sparsec.costs.gpu import best_dispatch, predict_seconds
from sparsec.costs.gpu_work import Problem
from sparsec.epilogues.step import step_constants
from sparsec.formats.cuda import GpuFormat, gpu_formats
from sparsec.formats.format import Named
from sparsec.hardware import Gpu
from sparsec.ir import Size
from sparsec.methods.method import Method
from sparsec.offers import Offer
from sparsec.ops import Chain, Convolution, Layer
from sparsec.ops.attention import Attention
from sparsec.passes.geometry import leading_pads
from sparsec.passes.graph import Var
from sparsec.passes.lower.kernel_calls import bind_kernel
from sparsec.passes.lower.operators import Lowering
from sparsec.passes.select.site import Site
from sparsec.passes.shapes import features_of, simplified, tokens_of, ungrouped
from sparsec.passes.slices import sliced_axis
from sparsec.schedules.cuda.access import Window
from sparsec.schedules.cuda.attention import attention_function
from sparsec.schedules.cuda.chain import chain_function
from sparsec.schedules.cuda.layer import Dispatch, Product, layer_function, schedules_for

_SCALES = (1 / 128, 1 / 32, 1 / 8, 1 / 2, 1, 4, 16, 64)  # of the planned size, which a dynamic one may take


@dataclass(frozen=True)
class Recipe(Named):
    """A layer's format on a GPU: how the weight is stored, and which schedule serves how many tokens."""

    dispatch: Dispatch

    @property
    def stored(self) -> GpuFormat:
        return self.dispatch[0][0].format

    @property
    def name(self) -> str:
        return self.stored.name


@dataclass(frozen=True)
class CudaProducts(Method):
    """Linear layers and convolutions alike, by any schedule that can read the format."""

    layout = "device"
    gpu: Gpu

    def takes(self, site: Site) -> bool:
        return True

    def offers(self, site: Site) -> Iterator[Offer]:
        """One for each schedule at the planned size. With a dynamic size, others join it for the other sizes."""
        layer, options, planned = site.layer, site.options, max(site.tokens, 1)
        # A layer with fp16 weights rounds its input too, which only the file's own type or the user may decide.
        half = layer.stored == "float16" and (layer.origin.dtype == "float16" or options.weights == "fp16")
        groups = layer.groups if isinstance(layer, Convolution) else None
        sizes = sorted({max(round(site.tokens * scale), 1) for scale in ((1,) if site.varies == "fixed" else _SCALES)})
        problems = {size: Problem(*layer.weight.shape, size, groups is not None) for size in sizes}
        caveat = "" if site.prices["device"] or options.tune else ", by prices that were not measured on a GPU"
        for stored in gpu_formats(half):
            schedules = schedules_for(stored, self.gpu.has_wgmma, groups)
            if refusal := stored.refusal(layer.weight) if schedules else "it has no kernel for this convolution":
                yield Offer(self, Recipe(((schedules_for(stored)[0], 0),)), refusal=refusal)
                continue
            load = stored.load(layer.weight)
            times = {s: {n: predict_seconds(s, load, problems[n], site.prices) for n in sizes} for s in schedules}
            for schedule in schedules:
                recipe = Recipe(best_dispatch(schedule, planned, times))
                remark = f"{schedule.label}, tile {schedule.tile}{caveat}"
                yield Offer(self, recipe, times[schedule][planned], load.bytes, remark=remark)

    def reads_halves(self, format: Recipe) -> bool:
        return format.stored.half

    def lower(self, lowering: Lowering, var: Var, layer: Layer, format: Recipe) -> None:
        tensors = lowering.graph.arguments(var)
        window, tokens, open_sizes = None, tokens_of(var), list[Size]()
        if isinstance(layer, Convolution):
            window, open_sizes = _window(layer, tensors[0], var)
            tokens = simplified(math.prod([ir.shape_of(var)[0], *ir.shape_of(var)[2:]]))
        dtypes = tuple(ir.dtype_of(tensor) for tensor in tensors)
        product = Product(*layer.weight.shape, layer.epilogue, dtypes, ir.dtype_of(var), window)
        arrays = format.stored.pack(layer.weight)
        arguments = [*tensors, *map(ir.constant, [*step_constants(layer.epilogue), *arrays.values()])]
        arguments += [format.stored.extent(arrays), tokens, *open_sizes]
        function = layer_function(product, format.dispatch, arrays)
        bind_kernel(lowering.graph, var, function, arguments, (layer.origin.name, *layer.merged))


def lower_chain(lowering: Lowering, var: Var) -> None:
    graph = lowering.graph
    if chain := graph.spec(var, Chain):
        tensors, constants = graph.arguments(var), map(ir.constant, step_constants(chain.epilogue))
        dtypes = [ir.dtype_of(tensor) for tensor in tensors]
        function = chain_function(chain.epilogue, cast(int, ir.shape_of(var)[-1]), dtypes, ir.dtype_of(var))
        bind_kernel(graph, var, function, [*tensors, *constants, tokens_of(var)])


def _window(layer: Convolution, x: relax.Expr, y: relax.Expr) -> tuple[Window, list[Size]]:
    """With the sizes that it leaves open, in order."""
    image, result, pads = ir.shape_of(x)[2:], ir.shape_of(y)[2:], leading_pads(layer, x, y)
    fixed = [tuple(size if isinstance(size, int) else None for size in sizes) for sizes in (image, result, pads)]
    window = Window(layer.window, layer.strides, layer.dilations, layer.groups, *fixed)
    return window, [size for size in (*image, *result, *pads) if not isinstance(size, int)]


def lower_attention(lowering: Lowering, var: Var) -> None:
    """An operand that is a part of a merged layer's result is read where it lies."""
    graph = lowering.graph
    if not (spec := graph.spec(var, Attention)):
        return
    arguments, operands = graph.arguments(var), list(spec.operands)
    queries, keys = (ir.shape_of(arguments[at])[-2] for at in (0, 1))
    for at, heads in enumerate(operands):
        part = sliced_axis(graph, ungrouped(graph, arguments[at])) if heads.layout == "tokens" else None
        if part and part.axis == part.source.ty.ndim - 1 and (features := features_of(part.source)):
            arguments[at], operands[at] = part.source, replace(heads, features=features, start=heads.start + part.start)
    function = attention_function(replace(spec, query=operands[0], key=operands[1], value=operands[2]))
    mask_sizes = ir.shape_of(arguments[-1])[:3] if spec.masked else []
    bind_kernel(graph, var, function, [*arguments, ir.shape_of(var)[0], queries, keys, *mask_sizes])
