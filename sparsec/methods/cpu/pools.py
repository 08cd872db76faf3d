"""The operators on fp32 images that have a window but no weight."""

import math
from collections.abc import Sequence
from typing import Any

from sparsec import ir
from sparsec.epilogues.sequence import Steps
from sparsec.hardware import Cpu
from sparsec.ops.windows import SumWindows
from sparsec.passes.geometry import POOLS, pool_geometry
from sparsec.passes.graph import Var
from sparsec.passes.lower.kernel_calls import bind_kernel
from sparsec.passes.lower.operators import Lowering
from sparsec.passes.shapes import is_float_tensor
from sparsec.schedules.cpu.convolution.overlap import overlap_kernel
from sparsec.schedules.cpu.convolution.pool import Pool, pool_kernel
from sparsec.schedules.cpu.convolution.stencil import Stencil, can_slide, stencil_kernel

_MOST_UNROLLED = 25  # taps


def lower_pool(cpu: Cpu, lowering: Lowering, var: Var) -> None:
    graph = lowering.graph
    if graph.operator(var) not in POOLS or not is_float_tensor(var):
        return
    (x,), pool = graph.arguments(var), graph.attributes(var)
    if pool.ceil_mode or not str(pool.layout).startswith("NC"):
        return
    mean = "padded_mean" if pool.count_include_pad or not any(map(int, pool.padding)) else "mean"
    kind, geometry = "max" if "max" in str(graph.operator(var)) else mean, pool_geometry(pool, x, var)
    if geometry.is_planar and geometry.window.taps <= _MOST_UNROLLED and can_slide(geometry.window):
        steps, stencil = Steps.of(()), Stencil.fitted(kind, geometry.window, geometry.usual_output, cpu.lanes)
        bind_kernel(graph, var, stencil_kernel(stencil, steps), [*geometry.sizes, x, ir.constant(steps.constants())])
        return
    size, strides, dilations = (_three(list(map(int, own)), 1) for own in (pool.pool_size, pool.strides, pool.dilation))
    (batch, channels, *image), pads = ir.shape_of(x), list(map(int, pool.padding))[: len(pool.pool_size)]
    sizes = [batch * channels, *_three(image, 1), *_three(ir.shape_of(var)[2:], 1), *_three(pads, 0)]
    bind_kernel(graph, var, pool_kernel(Pool(kind, size, strides, dilations, cpu.lanes)), [*sizes, x])


def lower_sum_of_windows(cpu: Cpu, lowering: Lowering, var: Var) -> None:
    graph = lowering.graph
    if not (spec := graph.spec(var, SumWindows)) or not is_float_tensor(var):
        return
    (columns, *pads), rank = graph.arguments(var), len(spec.strides)
    shape = ir.shape_of(columns)
    window, places = shape[2 : 2 + rank], shape[2 + rank :]
    if rank <= 3 and all(isinstance(size, int) for size in window):
        kernel = overlap_kernel(_three(window, 1), _three(spec.strides, 1), _three(spec.dilations, 1), cpu.lanes)
        sizes = [math.prod(shape[:2]), *_three(places, 1), *_three(ir.shape_of(var)[2:], 1), *_three(pads, 0)]
        bind_kernel(graph, var, kernel, [*sizes, columns])


def _three(values: Sequence[Any], filler: int) -> tuple[Any, ...]:
    return (filler, filler, *values)[-3:]
