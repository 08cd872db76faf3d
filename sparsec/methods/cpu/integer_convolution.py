"""Convolutions that multiply integers. Between them, images stay in planes of levels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tvm import relax

from sparsec import ir
from sparsec.epilogues.requantise import Requantise
from sparsec.epilogues.sequence import Steps
from sparsec.formats.bands import cut, pack_bands, row_work
from sparsec.formats.convolution.csf import Csf
from sparsec.formats.convolution.tiling import Window
from sparsec.formats.convolution.unfolded import Lines, Unfolded
from sparsec.formats.words import WORD
from sparsec.hardware import Cpu, thread_count
from sparsec.ir import Size
from sparsec.methods.cpu.encoded import EncodedPanels
from sparsec.methods.cpu.feeds import grid_constant
from sparsec.methods.method import Method
from sparsec.offers import Offer
from sparsec.ops.quantised import IntegerConvolution, Quantisation
from sparsec.options import Options
from sparsec.passes.geometry import Geometry, convolution_geometry, pool_geometry
from sparsec.passes.graph import Graph, Var
from sparsec.passes.lower.kernel_calls import kernel_call
from sparsec.passes.lower.operators import Lowering
from sparsec.passes.select.site import Site
from sparsec.passes.shapes import simplified
from sparsec.schedules.cpu.integer import planes, unfold
from sparsec.schedules.cpu.integer.convolution import Finish, convolution_kernel
from sparsec.schedules.cpu.integer.dot import dot_for
from sparsec.schedules.cpu.panels import PANEL, panel_widths
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import find_pattern

_MOST_POOLED = 64  # taps, which the kernel unrolls


def multiplies_integers(site: Site) -> bool:
    """A layer with three image axes is left to the fp32 kernels, as is one for which their format was asked."""
    planar = site.geometry is not None and site.geometry.is_planar
    return isinstance(site.layer, IntegerConvolution) and planar and site.asked != Csf.family


@dataclass(frozen=True)
class UnfoldedConvolution(Method):
    layout = "planes"
    rounds_input = True
    cpu: Cpu
    products: tuple[EncodedPanels, ...]  # the methods for linear layers of levels

    def takes(self, site: Site) -> bool:
        return multiplies_integers(site)

    def offers(self, site: Site) -> Iterator[Offer]:
        """Blocks may lie along the channels or along the file's own order, so both are tried."""
        layer, geometry = site.layer, site.geometry
        assert isinstance(layer, IntegerConvolution) and geometry
        window, batch, pixels = geometry.window, geometry.usual_batch, math.prod(geometry.usual_output)
        for whole_groups in (False, True)[: 1 + (layer.groups > 1)]:
            weight = Matrix(np.ones(layer.weight.shape, np.int8)) if whole_groups else layer.weight
            for by_tap in (False, True)[: 1 + (window.taps > 1)]:
                lines = Lines(window.taps, layer.groups, by_tap)
                arranged = lines.arranged(weight)
                pattern = site.pattern if arranged is layer.weight else find_pattern(arranged)
                for method, product in ((own, each) for own in self.products for each in own.formats_for(pattern)):
                    repeats = by_tap and (product.is_dense or product.gathered)
                    if not repeats and not (layer.groups > 1 and product.is_dense):
                        seconds = batch * method.product_seconds(site, product, arranged, pattern, pixels)
                        format = Unfolded(product, window, lines, whole_groups, method.multiply)
                        yield Offer(self, format, seconds, product.bytes(pattern))

    def lower(self, lowering: Lowering, var: Var, layer: IntegerConvolution, format: Unfolded) -> None:
        images = _images(lowering, self.cpu)
        images.hold(var, images.convolve(var, layer, format))


def lower_pool_of_levels(cpu: Cpu, lowering: Lowering, var: Var) -> None:
    if lowering.graph.operator(var) in ("nn.max_pool1d", "nn.max_pool2d"):
        images = _images(lowering, cpu)
        if result := images.pool(var):
            images.hold(var, result)


def _images(lowering: Lowering, cpu: Cpu) -> "_Images":
    return lowering.once(_Images, lambda: _Images(lowering.graph, lowering.options, cpu))


@dataclass(frozen=True)
class _Planes:
    tensor: relax.Expr
    grid: relax.Expr
    fixed: Quantisation | None = None  # the same grid, where it is known when compiling


class _Images:
    """Each result is turned back into an fp32 image, and the graph drops those that nothing goes on reading."""

    def __init__(self, graph: Graph, options: Options, cpu: Cpu) -> None:
        self._graph, self._cpu, self._dot = graph, cpu, dot_for(cpu)
        self._threads = thread_count(options.threads)
        self._planes: dict[relax.Expr, _Planes] = {}
        self._quantised: dict[tuple[relax.Expr, Quantisation | None], _Planes] = {}

    def hold(self, var: Var, result: _Planes) -> None:
        self._planes[var] = result
        kernel = planes.from_planes_kernel(ir.dtype_of(result.tensor), self._cpu.lanes)
        self._graph.replace(var, kernel_call(self._graph, kernel, [*_counts(var), result.tensor, result.grid], var.ty))

    def convolve(self, var: Var, layer: IntegerConvolution, format: Unfolded) -> _Planes:
        x, *operands = self._graph.arguments(var)
        geometry, source = convolution_geometry(layer, x, var), self._levels(x, layer.rounding.grid, var)
        sizes, copies, pixels = geometry.sizes, unfold.Copies(format.window), _counts(var)[1]
        if format.window == Window((1, 1)) and not any(layer.pads):
            runs = source.tensor
        else:
            runs = self._unfold(source.tensor, source.grid, geometry, var)
        channels = layer.weight.shape[1] // format.window.taps * layer.groups
        channel, tap = format.lines.sources(channels)
        sources = np.array(copies.taps, np.int32)[tap]
        sources[:, 0] += channel * copies.count
        sources = np.pad(sources, ((0, -len(sources) % WORD), (0, 0)), "edge")

        weight, tasks = format.lines.arranged(layer.weight), geometry.usual_batch * math.prod(geometry.usual_output)
        shares = self._threads if tasks < 4 * PANEL * self._threads else 1
        rows = _band_rows(format.product.format.tile, weight.shape[1], self._cpu)
        edges = cut(row_work(format.product, weight), rows, shares, format.row_multiple)
        bands = pack_bands(format.product, weight, edges)

        last = layer.epilogue[-1]
        grid = Quantisation(last.scale, last.zero_point) if isinstance(last, Requantise) else None
        steps = Steps.of(layer.epilogue[:-1] if grid else layer.epilogue)
        others = [self._planes.get(operand) or self._converted(operand, "float32", None, var) for operand in operands]
        finish = Finish(steps, tuple(ir.dtype_of(other.tensor) for other in others), "uint8" if grid else "float32")
        arguments = [
            *(sizes.batch, channels * copies.count, ir.shape_of(runs)[1], sizes.out_width, pixels),
            *(len(sources), sizes.outputs, len(edges) - 1, int(np.diff(edges).max()), runs, source.grid),
            *map(ir.constant, (sources, bands.table, bands.data, steps.constants())),
            *(part for other in others for part in (other.tensor, other.grid)),
            result_grid := grid_constant(grid),
        ]
        kernel = convolution_kernel(
            format.multiply, format.product, bands.dtypes, finish, self._cpu, panel_widths(pixels, self._cpu)
        )
        call = kernel_call(self._graph, kernel, arguments, _plane_type(var, finish.result), (layer.origin.name,))
        return _Planes(self._graph.emit(call, var), result_grid, grid)

    def pool(self, var: Var) -> _Planes | None:
        (x,), pool = self._graph.arguments(var), self._graph.attributes(var)
        source = self._planes.get(x)
        if not source or not source.fixed or math.prod(map(int, pool.pool_size)) > _MOST_POOLED:
            return None
        geometry = pool_geometry(pool, x, var)
        copies = self._unfold(source.tensor, grid_constant(None), geometry, var)
        call = kernel_call(
            self._graph, unfold.max_pool_kernel(geometry.window), [*geometry.sizes, copies], _plane_type(var, "uint8")
        )
        return _Planes(self._graph.emit(call, var), source.grid, source.fixed)

    def _unfold(self, levels: relax.Expr, grid: relax.Expr, geometry: Geometry, reader: Var) -> relax.Expr:
        copies, sizes = unfold.Copies(geometry.window), geometry.sizes
        shape = [simplified(sizes.batch * sizes.channels * copies.count), simplified(copies.pitch(sizes))]
        call = kernel_call(
            self._graph, unfold.unfold_kernel(geometry.window), [*sizes, levels, grid], relax.TensorType(shape, "uint8")
        )
        return self._graph.emit(call, reader)

    def _levels(self, image: relax.Expr, grid: Quantisation | None, reader: Var) -> _Planes:
        """With no grid, one is fitted."""
        if grid and (held := self._planes.get(image)) and held.fixed == grid:
            return held
        if (image, grid) not in self._quantised:
            self._quantised[image, grid] = self._converted(image, "uint8", grid, reader)
        return self._quantised[image, grid]

    def _converted(self, image: relax.Expr, dtype: str, grid: Quantisation | None, reader: Var) -> _Planes:
        held = grid_constant(grid)
        if dtype == "uint8" and grid is None:
            fit = kernel_call(
                self._graph, planes.fit_grid_kernel(self._dot), [math.prod(ir.shape_of(image)), image], held.ty
            )
            held = self._graph.emit(fit, reader)
        kernel = planes.to_planes_kernel(dtype, self._dot)
        call = kernel_call(self._graph, kernel, [*_counts(image), image, held], _plane_type(image, dtype))
        return _Planes(self._graph.emit(call, reader), held, grid)


def _band_rows(tile: int, inputs: int, cpu: Cpu) -> int:
    """With one tile the sums stay in L1; with more, a band must repay the loading of each."""
    return cpu.l1_bytes // (3 * 4 * PANEL) if inputs <= tile else cpu.l2_bytes // (8 * 4 * PANEL)


def _counts(image: relax.Expr) -> tuple[Size, Size]:
    """Of its planes, and of the pixels in each."""
    shape = ir.shape_of(image)
    return simplified(math.prod(shape[:2])), simplified(math.prod(shape[2:]))


def _plane_type(image: relax.Expr, dtype: str) -> relax.Type:
    count, pixels = _counts(image)
    return relax.TensorType([count, simplified(planes.pitch_of(pixels))], dtype)
