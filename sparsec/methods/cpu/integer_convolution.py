"""Convolutions that multiply integers, as a product with the unfolded image."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sparsec import ir
from sparsec.formats.bands import cut, pack_bands, row_work
from sparsec.formats.convolution.csf import Csf
from sparsec.formats.convolution.tiling import Window
from sparsec.formats.convolution.unfolded import Lines, Unfolded
from sparsec.formats.words import WORD
from sparsec.hardware import Cpu, thread_count
from sparsec.methods.cpu.encoded import EncodedPanels
from sparsec.methods.cpu.planes import images_of
from sparsec.methods.method import Method
from sparsec.offers import Offer
from sparsec.ops.quantised import IntegerConvolution
from sparsec.passes.geometry import convolution_geometry
from sparsec.passes.graph import Var
from sparsec.passes.lower.operators import Lowering
from sparsec.passes.select.site import Site
from sparsec.passes.shapes import simplified
from sparsec.schedules.cpu.integer import unfold
from sparsec.schedules.cpu.integer.convolution import convolution_kernel
from sparsec.schedules.cpu.panels import PANEL, panel_widths
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import find_pattern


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
        images, x = images_of(lowering, self.cpu), lowering.graph.arguments(var)[0]
        geometry, source = convolution_geometry(layer, x, var), images.levels(x, layer.rounding.grid, var)
        sizes, copies, pixels = (
            geometry.sizes,
            unfold.Copies(format.window),
            simplified(math.prod(ir.shape_of(var)[2:])),
        )
        if format.window == Window((1, 1)) and not any(layer.pads):
            runs = source.tensor
        else:
            runs = images.unfold(source.tensor, source.grid, format.window, sizes, var)
        channels = layer.weight.shape[1] // format.window.taps * layer.groups
        channel, tap = format.lines.sources(channels)
        sources = np.array(copies.taps, np.int32)[tap]
        sources[:, 0] += channel * copies.count
        sources = np.pad(sources, ((0, -len(sources) % WORD), (0, 0)), "edge")

        weight, tasks = format.lines.arranged(layer.weight), geometry.usual_batch * math.prod(geometry.usual_output)
        threads = thread_count(lowering.options.threads)
        shares = threads if tasks < 4 * PANEL * threads else 1
        rows = _band_rows(format.product.format.tile, weight.shape[1], self.cpu)
        edges = cut(row_work(format.product, weight), rows, shares, format.row_multiple)
        bands, ending = pack_bands(format.product, weight, edges), images.ending(var, layer)

        arguments = [
            *(sizes.batch, channels * copies.count, ir.shape_of(runs)[1], sizes.out_width, pixels),
            *(len(sources), sizes.outputs, len(edges) - 1, int(np.diff(edges).max()), runs, source.grid),
            *map(ir.constant, (sources, bands.table, bands.data)),
        ]
        kernel = convolution_kernel(
            format.multiply, format.product, bands.dtypes, ending.finish, self.cpu, panel_widths(pixels, self.cpu)
        )
        images.convolve(var, layer, kernel, arguments, ending)


def _band_rows(tile: int, inputs: int, cpu: Cpu) -> int:
    """With one tile the sums stay in L1; with more, a band must repay the loading of each."""
    return cpu.l1_bytes // (3 * 4 * PANEL) if inputs <= tile else cpu.l2_bytes // (8 * 4 * PANEL)
