"""What the floating-point convolutions share, the stencil of a depthwise layer, and plain loops."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, TypeAlias

from tvm import relax, tirx

from sparsec import ir
from sparsec.costs import convolution as costs
from sparsec.epilogues.sequence import Steps
from sparsec.formats.convolution.direct import Depthwise, Direct
from sparsec.formats.csr import Csr
from sparsec.hardware import Cpu
from sparsec.ir import Size
from sparsec.methods.cpu.integer_convolution import multiplies_integers
from sparsec.methods.method import Method
from sparsec.offers import Offer
from sparsec.ops import Convolution
from sparsec.options import Options
from sparsec.passes.geometry import Geometry, convolution_geometry, leading_pads
from sparsec.passes.graph import Var
from sparsec.passes.lower.kernel_calls import bind_kernel
from sparsec.passes.lower.operators import Lowering
from sparsec.passes.select.site import Site
from sparsec.schedules.cpu.convolution.direct import direct_kernel
from sparsec.schedules.cpu.convolution.sparse_stencil import block_rows, sparse_stencil_kernel
from sparsec.schedules.cpu.convolution.stencil import Stencil, can_slide, stencil_kernel

Call: TypeAlias = tuple[tirx.PrimFunc, list[relax.Expr | Size]]

_TAP_PRICE, _PIXEL_PRICE = 0.8, 7  # of the sparse stencil, in taps of the dense one


@dataclass(frozen=True)
class OnImages(Method):
    layout = "image"
    cpu: Cpu

    @abstractmethod
    def call(self, layer: Convolution, format: Any, x: relax.Expr, y: Var, steps: Steps, options: Options) -> Call:
        """The kernel, and its arguments before those of the epilogue."""

    def takes(self, site: Site) -> bool:
        return isinstance(site.layer, Convolution) and not multiplies_integers(site)

    def lower(self, lowering: Lowering, var: Var, layer: Convolution, format: Any) -> None:
        (x, *operands), steps = lowering.graph.arguments(var), Steps.of(layer.epilogue)
        kernel, arguments = self.call(layer, format, x, var, steps, lowering.options)
        arguments += [ir.constant(steps.constants()), *operands]
        bind_kernel(lowering.graph, var, kernel, arguments, (layer.origin.name,))

    def _dense_seconds(self, site: Site) -> float:
        """At one vector a cycle."""
        return site.layer.weight.size * site.tokens / self.cpu.lanes / costs.CYCLES_PER_SECOND


class DepthwiseConvolution(OnImages):
    def takes(self, site: Site) -> bool:
        return super().takes(site) and is_stencil(site)

    def offers(self, site: Site) -> list[Offer]:
        why = "a depthwise layer is limited by its pixels, not by its weights"
        return [Offer(self, Depthwise(), self._dense_seconds(site), Depthwise().bytes(site.pattern), remark=why)]

    def call(self, layer: Convolution, format: Any, x: relax.Expr, y: Var, steps: Steps, options: Options) -> Call:
        geometry = convolution_geometry(layer, x, y)
        layers, depth = (None, ()) if geometry.is_planar else (geometry.layers, geometry.depth)
        stencil = Stencil.fitted("depthwise", geometry.window, geometry.usual_output, self.cpu.lanes, layers)
        return stencil_kernel(stencil, steps), [*geometry.sizes, *depth, x, ir.constant(format.pack(layer.weight)[0])]


class SparseDepthwiseConvolution(OnImages):
    def takes(self, site: Site) -> bool:
        if not super().takes(site) or not is_stencil(site):
            return False
        return geometry_of(site).is_planar and geometry_of(site).window.strides[1] == 1

    def offers(self, site: Site) -> list[Offer]:
        work = _TAP_PRICE * site.pattern.nonzeros + _PIXEL_PRICE * site.pattern.rows
        seconds = self._dense_seconds(site) * work / site.layer.weight.size
        return [Offer(self, Csr(), seconds, Csr().bytes(site.pattern))]

    def call(self, layer: Convolution, format: Any, x: relax.Expr, y: Var, steps: Steps, options: Options) -> Call:
        geometry = convolution_geometry(layer, x, y)
        height, width = geometry.usual_output
        lanes = min(self.cpu.lanes, 8) if width <= 8 else self.cpu.lanes
        kernel = sparse_stencil_kernel(geometry.window, block_rows(height), lanes, steps)
        return kernel, [*geometry.sizes, x, *map(ir.constant, format.pack(layer.weight))]


class DirectConvolution(OnImages):
    def takes(self, site: Site) -> bool:
        return super().takes(site) and geometry_of(site).rank > 3

    def offers(self, site: Site) -> list[Offer]:
        remark = "it runs as plain dense loops, since it has more than three image axes"
        return [Offer(self, Direct(), 4 * self._dense_seconds(site), Direct().bytes(site.pattern), remark=remark)]

    def call(self, layer: Convolution, format: Any, x: relax.Expr, y: Var, steps: Steps, options: Options) -> Call:
        (batch, channels, *image), (_, outputs, *result) = ir.shape_of(x), ir.shape_of(y)
        sizes = [batch, channels, outputs, layer.groups, *image, *result, *leading_pads(layer, x, y)]
        weight = ir.constant(format.pack(layer.weight)[0])
        return direct_kernel(layer.window, layer.strides, layer.dilations, steps), [*sizes, x, weight]


def geometry_of(site: Site) -> Geometry:
    assert site.geometry
    return site.geometry


def is_stencil(site: Site) -> bool:
    geometry, layer = geometry_of(site), site.layer
    assert isinstance(layer, Convolution)
    depthwise = layer.groups > 1 and layer.weight.shape[1] == math.prod(layer.window)
    return depthwise and geometry.rank <= 3 and can_slide(geometry.window)
