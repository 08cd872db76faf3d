"""Convolutions in floating point: staged tiles of pixels, a stencil for depthwise layers, and plain loops."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeAlias

from tvm import relax, tirx

from sparsec import ir
from sparsec.costs import convolution as costs
from sparsec.epilogues.sequence import Steps
from sparsec.formats.bands import cut, pack_bands, row_work
from sparsec.formats.convolution.csf import Csf
from sparsec.formats.convolution.direct import Depthwise, Direct
from sparsec.formats.convolution.tiling import Tiling
from sparsec.formats.convolution.winograd import Winograd
from sparsec.formats.narrow import VALUE_BYTES
from sparsec.hardware import Cpu, thread_count
from sparsec.ir import Size
from sparsec.methods.cpu.integer_convolution import multiplies_integers
from sparsec.methods.method import Method
from sparsec.offers import Offer
from sparsec.ops import Convolution
from sparsec.options import Options
from sparsec.passes.geometry import convolution_geometry, leading_pads
from sparsec.passes.graph import Var
from sparsec.passes.lower.kernel_calls import bind_kernel
from sparsec.passes.lower.operators import Lowering
from sparsec.passes.select.site import Site
from sparsec.schedules.cpu.convolution.convolution import convolution_kernel
from sparsec.schedules.cpu.convolution.direct import direct_kernel
from sparsec.schedules.cpu.convolution.stencil import Stencil, can_slide, stencil_kernel
from sparsec.sparsity.pattern import Pattern

Call: TypeAlias = tuple[tirx.PrimFunc, list[relax.Expr | Size]]

_OFFERS_PER_NAME = 4  # the tuner may measure them
_TILES_TO_BALANCE = 8  # with so many for each thread, one more or less does not matter
_DENSE_BLOCKS = (2, 3, 4, 6)
_SPARSE_BLOCKS = (2, 4, 8)


@dataclass(frozen=True)
class _OnImages(Method):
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


class DepthwiseConvolution(_OnImages):
    def takes(self, site: Site) -> bool:
        return super().takes(site) and _is_stencil(site)

    def offers(self, site: Site) -> list[Offer]:
        why = "a depthwise layer is limited by its pixels, not by its weights"
        return [Offer(self, Depthwise(), self._dense_seconds(site), Depthwise().bytes(site.pattern), remark=why)]

    def call(self, layer: Convolution, format: Any, x: relax.Expr, y: Var, steps: Steps, options: Options) -> Call:
        geometry = convolution_geometry(layer, x, y)
        assert geometry.window
        stencil = Stencil.fitted("depthwise", geometry.window, geometry.usual_output, self.cpu.lanes)
        return stencil_kernel(stencil, steps), [*geometry.sizes, x, ir.constant(format.pack(layer.weight)[0])]


class DirectConvolution(_OnImages):
    def offers(self, site: Site) -> list[Offer]:
        why = "its window is too large to stage" if _work(site) else "it has more than two image axes"
        seconds, remark = 4 * self._dense_seconds(site), f"it runs as plain dense loops, since {why}"
        return [Offer(self, Direct(), seconds, Direct().bytes(site.pattern), remark=remark, reserve=True)]

    def call(self, layer: Convolution, format: Any, x: relax.Expr, y: Var, steps: Steps, options: Options) -> Call:
        (batch, channels, *image), (_, outputs, *result) = ir.shape_of(x), ir.shape_of(y)
        sizes = [batch, channels, outputs, layer.groups, *image, *result, *leading_pads(layer, x, y)]
        weight = ir.constant(format.pack(layer.weight)[0])
        return direct_kernel(layer.window, layer.strides, layer.dilations, steps), [*sizes, x, weight]


class TiledConvolution(_OnImages):
    def takes(self, site: Site) -> bool:
        return super().takes(site) and bool(_work(site)) and not _is_stencil(site)

    def offers(self, site: Site) -> list[Offer]:
        by_name: dict[str, list[Offer]] = defaultdict(list)
        for offer in self._offers(site):
            by_name[offer.format.name].append(offer)
        return [offer for own in by_name.values() for offer in sorted(own, key=lambda o: o.seconds)[:_OFFERS_PER_NAME]]

    def call(self, layer: Convolution, format: Any, x: relax.Expr, y: Var, steps: Steps, options: Options) -> Call:
        geometry = convolution_geometry(layer, x, y)
        tiles = costs.tile_count(format.tiling, geometry.usual_batch, geometry.usual_output)
        edges = self._band_edges(layer, format, tiles, thread_count(options.threads))
        bands = pack_bands(format, layer.weight, edges, layer.stored)
        arguments = [*geometry.sizes, layer.groups, len(edges) - 1, x, *map(ir.constant, (bands.table, bands.data))]
        return convolution_kernel(format, layer.stored, steps, self.cpu), arguments

    def _offers(self, site: Site) -> Iterator[Offer]:
        work, pattern, spared = _work(site), site.pattern, 4 - VALUE_BYTES[site.layer.stored]
        assert work
        for tiling in costs.tilings(work, self.cpu):
            for format in self._trees(site, tiling, work.inputs):
                size = format.bytes(pattern) - round(format.entries(pattern) * format.block * spared)
                refusal = format.refusal(pattern)
                seconds = math.inf if refusal else costs.tree_seconds(format, size, work, self.cpu)
                yield Offer(self, format, seconds, size, refusal)
            # The transformed filters would not be exact in a narrower type.
            for paired in self._winograds(tiling, work.inputs) if not spared else ():
                size, refusal = paired.bytes(pattern), paired.refusal(pattern)
                seconds = math.inf if refusal else costs.winograd_seconds(paired, size, work, self.cpu)
                remark = "Winograd's method saves a third of the products"
                yield Offer(self, paired, seconds, size, refusal, remark=remark)

    def _trees(self, site: Site, tiling: Tiling, inputs: int) -> Iterator[Csf]:
        for channels in costs.channel_tiles(tiling, inputs, self.cpu):
            plain = Csf(tiling, channels, family="sell" if site.asked == "sell" else "csf")
            yield from (replace(plain, height=rows) for rows in (1, 2) if rows * tiling.vectors < self.cpu.registers)
            blocked = [replace(plain, block=block, family="bsr") for block in _SPARSE_BLOCKS]
            asked = any(site.asked in format.spellings for format in blocked)
            yield from (format for format in blocked if asked or _has_blocks(site.pattern, format.block))
            yield from (replace(plain, block=block, family="dense") for block in _DENSE_BLOCKS)
        if site.asked == "csr":
            yield Csf(tiling, inputs, family="csr")

    def _winograds(self, tiling: Tiling, inputs: int) -> Iterator[Winograd]:
        if tiling.tall and tiling.vectors % 2 == 0 and Winograd.suits(tiling.window):
            for channels in costs.channel_tiles(Winograd(tiling, 1, 1).term.tiling, inputs, self.cpu):
                yield from (Winograd(tiling, channels, block) for block in _DENSE_BLOCKS)

    def _band_edges(self, layer: Convolution, format: Any, tiles: int, workers: int) -> list[int]:
        """No band crosses a group. Each stages the pixels again, so there are several only where threads need them."""
        tasks, usual_rows = tiles * layer.groups, costs.band_rows(format.tiling, self.cpu)
        shares = 1 if tasks >= _TILES_TO_BALANCE * workers else workers // math.gcd(workers, tasks)
        work, rows = row_work(format, layer.weight), layer.weight.shape[0]
        edges = [0]
        for start, end in pairwise(range(0, rows + 1, rows // layer.groups)):
            edges += [start + edge for edge in cut(work[start:end], usual_rows, shares, format.row_multiple)[1:]]
        return edges


def _work(site: Site) -> costs.Work | None:
    """None for more than two image axes."""
    geometry, layer = site.geometry, site.layer
    assert geometry and isinstance(layer, Convolution)
    sizes = geometry.usual_batch, geometry.usual_output
    return costs.Work(site.pattern, geometry.window, layer.groups, *sizes) if geometry.window else None


def _is_stencil(site: Site) -> bool:
    work = _work(site)
    return work is not None and work.inputs == 1 and work.groups > 1 and can_slide(work.window)


def _has_blocks(pattern: Pattern, size: int) -> bool:
    """Whether blocks of so many rows are fuller than chance makes them. Dense storage skips whole rows itself."""
    chance = max(1 / size, 1 - pattern.sparsity)
    return pattern.kind != "channel" and pattern.block_fill.get((size, 1), 0) > 1.2 * chance
