"""Pack the convolutions' weights, and turn convolutions and pools into calls of their kernels."""

import math
from itertools import pairwise

import tvm
from tvm import relax, tirx

from sparsec import ir, progress
from sparsec.costs.convolution import band_rows, tile_count
from sparsec.epilogues.sequence import Steps
from sparsec.formats.bands import cut, pack_bands, row_work
from sparsec.formats.convolution.csf import Csf
from sparsec.formats.convolution.direct import Depthwise, Direct
from sparsec.formats.convolution.paired import PairedRows
from sparsec.hardware import Cpu, thread_count
from sparsec.ir import Size
from sparsec.ops import Convolution
from sparsec.options import Options
from sparsec.passes.geometry import (
    POOLS,
    Geometry,
    convolution_geometry,
    leading_pads,
    pool_geometry,
)
from sparsec.passes.graph import Graph, Var, graph_pass
from sparsec.passes.lower.kernel_calls import bind_kernel
from sparsec.passes.shapes import is_float_tensor
from sparsec.schedules.cpu.convolution.convolution import convolution_kernel
from sparsec.schedules.cpu.convolution.direct import direct_kernel
from sparsec.schedules.cpu.convolution.stencil import Stencil, can_slide, stencil_kernel

_TILES_TO_BALANCE = 8  # with so many for each thread, one more or less does not matter


def lower_images(options: Options, cpu: Cpu) -> tvm.transform.Pass:
    def rewrite(graph: Graph) -> None:
        variables = list(graph)
        for done, var in enumerate(variables):
            if (layer := graph.spec(var, Convolution)) and isinstance(layer.format, Csf | PairedRows | Direct):
                progress.report("packing weights", done, len(variables))
                x, *operands = graph.arguments(var)
                steps = Steps.of(layer.epilogue)
                kernel, arguments = _convolution(layer, x, var, steps, options, cpu)
                arguments += [ir.constant(steps.constants()), *operands]
                bind_kernel(graph, var, kernel, arguments, (layer.origin.name,))
            elif graph.operator(var) in POOLS and is_float_tensor(var):
                _lower_pool(graph, var, cpu)

    return graph_pass("LowerImages", rewrite)


def band_edges(layer: Convolution, tiles: int, usual_rows: int, threads: int | None) -> list[int]:
    """No band crosses a group. Each band stages the pixels again, so there are several only where threads need them."""
    assert layer.format
    workers = thread_count(threads)
    tasks = tiles * layer.groups
    shares = 1 if tasks >= _TILES_TO_BALANCE * workers else workers // math.gcd(workers, tasks)
    work, rows = row_work(layer.format, layer.weight), layer.weight.shape[0]
    edges = [0]
    for start, end in pairwise(range(0, rows + 1, rows // layer.groups)):
        edges += [start + edge for edge in cut(work[start:end], usual_rows, shares, layer.format.row_multiple)[1:]]
    return edges


def _convolution(
    layer: Convolution, x: relax.Expr, y: Var, steps: Steps, options: Options, cpu: Cpu
) -> tuple[tirx.PrimFunc, list[relax.Expr | Size]]:
    """The kernel, and its arguments before those of the epilogue."""
    format, geometry = layer.format, convolution_geometry(layer, x, y)
    if isinstance(format, Csf | PairedRows):
        tiles = tile_count(format.tiling, geometry.usual_batch, geometry.usual_output)
        edges = band_edges(layer, tiles, band_rows(format.tiling, cpu), options.threads)
        bands = pack_bands(format, layer.weight, edges, layer.stored)
        packed = map(ir.constant, (bands.table, bands.data))
        return convolution_kernel(format, layer.stored, steps, cpu), [
            *geometry.sizes,
            layer.groups,
            len(edges) - 1,
            x,
            *packed,
        ]
    assert format
    weight = ir.constant(format.pack(layer.weight)[0])
    if isinstance(format, Depthwise):
        return stencil_kernel(_stencil("depthwise", geometry, cpu), steps), [*geometry.sizes, x, weight]
    (batch, channels, *image), (_, outputs, *result) = ir.shape_of(x), ir.shape_of(y)
    sizes = [batch, channels, outputs, layer.groups, *image, *result, *leading_pads(layer, x, y)]
    return direct_kernel(layer.window, layer.strides, layer.dilations, steps), [*sizes, x, weight]


def _lower_pool(graph: Graph, var: Var, cpu: Cpu) -> None:
    """A window that is too large to unroll is left to the default schedule."""
    (x,), pool = graph.arguments(var), graph.attributes(var)
    geometry = pool_geometry(pool, x, var)
    if geometry.window and can_slide(geometry.window) and not pool.ceil_mode:
        mean = "padded_mean" if pool.count_include_pad or not any(map(int, pool.padding)) else "mean"
        kind, steps = "max" if "max" in str(graph.operator(var)) else mean, Steps.of(())
        kernel = stencil_kernel(_stencil(kind, geometry, cpu), steps)
        bind_kernel(graph, var, kernel, [*geometry.sizes, x, ir.constant(steps.constants())])


def _stencil(kind: str, geometry: Geometry, cpu: Cpu) -> Stencil:
    assert geometry.window
    return Stencil.fitted(kind, geometry.window, geometry.usual_output, cpu.lanes)
