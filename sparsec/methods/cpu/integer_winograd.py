"""Dense 3x3 integer convolutions by Winograd's method, where int16 products are not much slower than those of bytes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sparsec import ir
from sparsec.costs.cost_model import priced
from sparsec.costs.panels import panel_work
from sparsec.formats.convolution.integer_winograd import TRANSFORMS, IntegerWinograd
from sparsec.formats.convolution.tiling import Window
from sparsec.hardware import Cpu
from sparsec.methods.cpu.integer_convolution import multiplies_integers
from sparsec.methods.cpu.planes import images_of
from sparsec.methods.cpu.word_formats import DenseWordPanels
from sparsec.methods.method import Method
from sparsec.offers import Offer
from sparsec.ops.quantised import IntegerConvolution
from sparsec.passes.geometry import convolution_geometry
from sparsec.passes.graph import Var
from sparsec.passes.lower.operators import Lowering
from sparsec.passes.select.site import Site
from sparsec.passes.shapes import simplified
from sparsec.schedules.cpu.integer.dot import dot_for
from sparsec.schedules.cpu.integer.winograd import BAND, Terms, strip_widths, winograd_kernel
from sparsec.schedules.cpu.panels import granule
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern


@dataclass(frozen=True)
class WinogradOfLevels(Method):
    layout = "planes"
    rounds_input = True
    cpu: Cpu

    def takes(self, site: Site) -> bool:
        plain = site.geometry is not None and site.geometry.window == Window((3, 3))
        single = isinstance(site.layer, IntegerConvolution) and site.layer.groups == 1
        return plain and single and multiplies_integers(site) and dot_for(self.cpu).saturating

    def offers(self, site: Site) -> Iterator[Offer]:
        host, term = (
            DenseWordPanels(self.cpu),
            replace(site.pattern, columns=site.pattern.columns // 9, empty_columns=0),
        )
        for format in (IntegerWinograd(own, side) for own in host.formats_in(Terms(), term) for side in TRANSFORMS):
            if format.is_exact(site.layer.weight):
                remark = f"Winograd's method saves {1 - format.span**2 / (3 * format.side) ** 2:.0%} of the products"
                yield Offer(self, format, self._seconds(site, format, term), format.bytes(site.pattern), remark=remark)

    def _seconds(self, site: Site, format: IntegerWinograd, term: Pattern) -> float:
        """The terms are up to eight times as large as the filters, so all the time of reading them is counted."""
        assert site.geometry
        blocks = math.prod(math.ceil(size / format.side) for size in site.geometry.usual_output)
        walk = partial(DenseWordPanels(self.cpu).walk, format.term, term)
        work = {**panel_work(walk, term, 0, blocks, self.cpu, Terms(), granule(self.cpu))}
        work["transform"] = term.columns * math.ceil(blocks / self.cpu.lanes)
        reading = priced({"byte": format.bytes(site.pattern)}, site.prices, cached=False)
        return reading + site.geometry.usual_batch * format.span**2 * priced(work, site.prices, cached=True)

    def lower(self, lowering: Lowering, var: Var, layer: IntegerConvolution, format: IntegerWinograd) -> None:
        images, x = images_of(lowering, self.cpu), lowering.graph.arguments(var)[0]
        sizes, source = convolution_geometry(layer, x, var).sizes, images.levels(x, layer.rounding.grid, var)
        output = sizes.out_height, sizes.out_width
        down, across = (simplified((size + format.side - 1) // format.side) for size in output)
        blocks = sizes._replace(out_height=down, out_width=across)
        copies = images.unfold(source.tensor, source.grid, format.blocks, blocks, var)

        levels, ending = layer.weight.dense(), images.ending(var, layer)
        terms = np.concatenate(
            [format.pack(Matrix(levels[row : row + BAND]))[0] for row in range(0, len(levels), BAND)]
        )
        arguments = [
            *(sizes.batch, sizes.channels, ir.shape_of(copies)[1], sizes.outputs, *output, copies, source.grid),
            *map(ir.constant, (terms, levels.sum(axis=1).astype(np.int32))),
        ]
        kernel = winograd_kernel(format, ending.finish, self.cpu, strip_widths(*output, format.side, self.cpu))
        images.convolve(var, layer, kernel, arguments, ending)
