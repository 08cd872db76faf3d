"""Linear layers and convolutions on a GPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tvm import relax

from sparsec import ir
from sparsec.costs.gpu import best_dispatch, predict_seconds
from sparsec.costs.gpu_work import Problem
from sparsec.epilogues.step import step_constants
from sparsec.formats.cuda import GpuFormat
from sparsec.formats.format import Named
from sparsec.hardware import Gpu
from sparsec.ir import Size
from sparsec.methods.cuda.numbers import numbers_of
from sparsec.methods.method import Method
from sparsec.offers import Offer
from sparsec.ops import Convolution, Layer
from sparsec.passes.geometry import leading_pads
from sparsec.passes.graph import Var
from sparsec.passes.lower.kernel_calls import bind_kernel
from sparsec.passes.lower.operators import Lowering
from sparsec.passes.select.site import Site
from sparsec.passes.shapes import simplified, tokens_of
from sparsec.schedules.cuda.access import Window
from sparsec.schedules.cuda.layer import Dispatch, Product, layer_function, schedules_for

_SCALES = (1 / 128, 1 / 32, 1 / 8, 1 / 2, 1, 4, 16, 64)  # of the planned size, which a dynamic one may take


@dataclass(frozen=True, repr=False)
class Recipe(Named):
    """A layer's format on a GPU: how the weight is stored, and which schedule serves how many tokens."""

    dispatch: Dispatch

    @property
    def stored(self) -> GpuFormat:
        return self.dispatch[0][0].format

    @property
    def family(self) -> str:
        return self.stored.family

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def spellings(self) -> set[str]:
        return self.stored.spellings

    def __repr__(self) -> str:
        """It keys tuning records, which are older than the codes."""
        return f"Recipe(dispatch={self.dispatch!r}{f', {self.stored.codes}' if self.stored.codes else ''})"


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
        numbers, groups = numbers_of(layer, options), layer.groups if isinstance(layer, Convolution) else None
        scales = (1,) if site.varies == "fixed" else _SCALES
        sizes = sorted({max(round(site.tokens * scale), 1) for scale in scales})
        problems = {size: Problem(*layer.weight.shape, size, groups is not None) for size in sizes}
        caveat = "" if site.prices["device"] or options.tune else ", by prices that were not measured on a GPU"
        formats = numbers.formats()
        narrowest = formats[0] if numbers.grouped and schedules_for(formats[0], groups=groups) else None
        for stored in formats:
            schedules = schedules_for(stored, self.gpu.has_wgmma, groups)
            refused = Offer(self, Recipe(((schedules_for(stored)[0], 0),)))
            if refusal := stored.refusal(layer.weight) if schedules else "it has no kernel for this convolution":
                yield replace(refused, refusal=refusal)
                continue
            load = stored.load(layer.weight)
            insisted = site.asks_for(stored) and not stored.is_dense
            if narrowest and not insisted and load.bytes > narrowest.load(layer.weight).bytes:
                yield replace(refused, refusal="it would take more memory than the quantised weights")
                continue
            times = {s: {n: predict_seconds(s, load, problems[n], site.prices) for n in sizes} for s in schedules}
            for schedule in schedules:
                recipe = Recipe(best_dispatch(schedule, planned, times))
                held = [f"{stored.value_bits}-bit weights, widened on the chip"] if stored.codes else []
                remark = "; ".join([f"{schedule.label}, tile {schedule.tile}{caveat}", *numbers.remarks, *held])
                singles = site.single_calls and site.single_calls * times[recipe.dispatch[0][0]][1]
                yield Offer(self, recipe, times[schedule][planned], load.bytes, remark=remark, other_seconds=singles)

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
        bind_kernel(lowering.graph, var, function, arguments, layer.names)


def _window(layer: Convolution, x: relax.Expr, y: relax.Expr) -> tuple[Window, list[Size]]:
    """With the sizes that it leaves open, in order."""
    image, result, pads = ir.shape_of(x)[2:], ir.shape_of(y)[2:], leading_pads(layer, x, y)
    fixed = [tuple(size if isinstance(size, int) else None for size in sizes) for sizes in (image, result, pads)]
    window = Window(layer.window, layer.strides, layer.dilations, layer.groups, *fixed)
    return window, [size for size in (*image, *result, *pads) if not isinstance(size, int)]
