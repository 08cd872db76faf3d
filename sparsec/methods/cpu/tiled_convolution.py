"""Convolutions on staged tiles of pixels: sparse or dense, in fp32 or 16 bits, and by Winograd's method."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from tvm import relax

from sparsec import ir
from sparsec.costs import convolution as costs
from sparsec.epilogues.sequence import Steps
from sparsec.formats.bands import cut, pack_bands, row_work
from sparsec.formats.convolution.csf import Csf
from sparsec.formats.convolution.tiling import Tiling, Window
from sparsec.formats.convolution.winograd import Winograd
from sparsec.hardware import thread_count
from sparsec.methods.cpu.convolution import Call, OnImages, geometry_of, is_stencil
from sparsec.offers import Offer
from sparsec.ops import Convolution
from sparsec.ops.quantised import IntegerLayer
from sparsec.options import Options
from sparsec.passes.geometry import Geometry, convolution_geometry
from sparsec.passes.graph import Var
from sparsec.passes.select.site import Site
from sparsec.schedules.cpu.convolution.convolution import convolution_kernel
from sparsec.schedules.cpu.encodings.encoded import Encoded, encoded
from sparsec.schedules.cpu.encodings.encoding import Encoding
from sparsec.schedules.cpu.encodings.widened import Widened
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

_OFFERS_OF_A_KIND = 4  # the tuner may measure them
_TILES_TO_BALANCE = 8  # with so many for each thread, one more or less does not matter
_USUAL_TAPS = 64  # a larger window may be better staged row by row
_LONGEST_ROW = 4096  # taps that 16-bit offsets can always span
_WIDEST_LOAD = 64  # pixels that one vector is picked from
_DENSE_BLOCKS = (2, 3, 4, 6)
_SPARSE_BLOCKS = (2, 4, 8)


@dataclass(frozen=True)
class TiledConvolution(OnImages):
    families = (Csf.family,)
    encoding: Encoding = field(default_factory=Widened)  # whose words are single weights

    @property
    def bits(self) -> int:
        return self.encoding.bits

    def takes(self, site: Site) -> bool:
        if not super().takes(site) or geometry_of(site).rank > 3 or is_stencil(site):
            return False
        if not self.encoding.converts:
            return True
        shuffled = geometry_of(site).window.strides[1] * self.encoding.tokens(self.cpu) <= _WIDEST_LOAD
        exact = isinstance(site.layer, IntegerLayer) or not site.layer.weight.is_finite
        return self.encoding.bits >= site.options.precision and shuffled and not exact

    def offers(self, site: Site) -> list[Offer]:
        kinds: dict[object, list[Offer]] = defaultdict(list)
        for offer in (offer for work in _works(site, self.encoding) for offer in self._offers(site, work)):
            kinds[offer.format.name, offer.remark].append(offer)
        return [offer for own in kinds.values() for offer in sorted(own, key=lambda o: o.seconds)[:_OFFERS_OF_A_KIND]]

    def call(self, layer: Convolution, format: Any, x: relax.Expr, y: Var, steps: Steps, options: Options) -> Call:
        geometry, pair = convolution_geometry(layer, x, y), encoded(format, layer.stored)
        format = pair.format
        tiles = costs.tile_count(format, geometry.usual_batch, geometry.usual_output)
        edges = self._band_edges(layer, format, tiles, thread_count(options.threads))
        shifts = geometry.shifts(format.tiling.window)
        bands = pack_bands(pair, _by_parts(layer.weight, geometry, format), edges)
        counts, tables = (
            (layer.groups, len(edges) - 1, len(shifts), _apart(geometry, format.tiling.window)),
            (shifts, bands.table, bands.data),
        )
        arguments = [*geometry.sizes, *geometry.depth, *counts, x, *map(ir.constant, tables)]
        return convolution_kernel(format, pair.encoding, steps, self.cpu), arguments

    def _offers(self, site: Site, work: costs.Work) -> Iterator[Offer]:
        pattern, parts, stored = work.pattern, len(work.shifts), site.layer.stored
        for tiling in costs.tilings(work, self.cpu):
            for tree in self._trees(site, tiling, work):
                format = Encoded(tree, self.encoding) if self.encoding.converts else tree
                size = parts * encoded(format, stored).bytes(pattern)
                refusal = format.refusal(pattern)
                seconds = math.inf if refusal else costs.tree_seconds(tree, size, work, self.cpu)
                yield Offer(self, format, seconds, size, refusal)
        # The transformed filters would not be exact in a narrower type.
        for plain in costs.winograds(work, self.cpu) if stored == "float32" and not self.encoding.converts else ():
            for winograd in (replace(plain, block=block) for block in _DENSE_BLOCKS):
                size, refusal = parts * winograd.bytes(pattern), winograd.refusal(pattern)
                seconds = math.inf if refusal else costs.winograd_seconds(winograd, size, work, self.cpu)
                share = winograd.terms * winograd.term.tiling.window.taps / work.window.taps / math.prod(plain.outputs)
                remark = f"Winograd's method saves {1 - share:.0%} of the products"
                yield Offer(self, winograd, seconds, size, refusal, remark=remark)

    def _trees(self, site: Site, tiling: Tiling, work: costs.Work) -> Iterator[Csf]:
        for channels in costs.channel_tiles(tiling, work, self.cpu):
            sliced = Csf(tiling, channels, family="sell")  # the same tree, under the name that linear layers know
            plain = sliced if site.asks_for(sliced) else Csf(tiling, channels)
            yield from (replace(plain, height=rows) for rows in (1, 2) if rows * tiling.vectors < self.cpu.registers)
            blocked = [replace(plain, block=block, family="bsr") for block in _SPARSE_BLOCKS]
            asked = any(map(site.asks_for, blocked))
            yield from (format for format in blocked if asked or _has_blocks(site.pattern, format.block))
            yield from (replace(plain, block=block, family="dense") for block in _DENSE_BLOCKS)
        if site.asks_for(untiled := Csf(tiling, work.inputs, family="csr")) and not self.encoding.converts:
            yield untiled

    def _band_edges(self, layer: Convolution, format: Any, tiles: int, workers: int) -> list[int]:
        """No band crosses a group. Each stages the pixels again, so there are several only where threads need them."""
        tasks, usual_rows = tiles * layer.groups, costs.band_rows(format, self.cpu)
        shares = 1 if tasks >= _TILES_TO_BALANCE * workers else workers // math.gcd(workers, tasks)
        work, rows = row_work(format, layer.weight), layer.weight.shape[0]
        edges = [0]
        for start, end in pairwise(range(0, rows + 1, rows // layer.groups)):
            edges += [start + edge for edge in cut(work[start:end], usual_rows, shares, format.row_multiple)[1:]]
        return edges


def _works(site: Site, encoding: Encoding) -> Iterator[costs.Work]:
    """The window's planes are its parts. Rows, columns or taps may be too, and are skipped in the padding."""
    geometry, layer, pattern = geometry_of(site), site.layer, site.pattern
    assert isinstance(layer, Convolution)
    window, multiply = geometry.window, site.prices[encoding.instruction] / site.prices["multiply"] / 2
    dilated, sizes = max(window.dilations) > 1, [window.size]
    sizes += [(1, window.size[1])] * (dilated or window.taps > _USUAL_TAPS)
    sizes += [(1, 1)] * (dilated or window.size[1] > _LONGEST_ROW)
    parts = [replace(window, size=size) for size in sizes]
    if window.strides[0] == 1 and window.dilations[0] > 1:
        spaced = replace(window, strides=(window.dilations[0], window.strides[1]))
        parts += [spaced, replace(spaced, size=(window.size[0], 1))]
    for part in dict.fromkeys(parts):
        shifts, apart, usual = geometry.shifts(part), _apart(geometry, part), geometry.usual
        phases = usual._replace(batch=usual.batch * apart, out_height=math.ceil(usual.out_height / apart))
        shares = {name: getattr(pattern, name) // len(shifts) for name in ("columns", "nonzeros", "empty_columns")}
        own = replace(pattern, **shares)
        yield costs.Work(own, part, layer.groups, phases, geometry.usual_depth, shifts, encoding, multiply)


def _apart(geometry: Geometry, part: Window) -> int:
    """A tile may take every so many output rows. To the part of the window, that is a longer stride."""
    return part.strides[0] // geometry.window.strides[0]


def _by_parts(weight: Matrix, geometry: Geometry, format: Csf | Winograd) -> Matrix:
    """With each row ordered by part, channel and tap, and each part filled up to whole tiles of channels."""
    whole, part, rows = geometry.window, format.tiling.window, weight.shape[0]
    if whole.size == part.size and len(geometry.layers) == 1:
        return weight
    down, across = ((size // own, own) for size, own in zip(whole.size, part.size, strict=True))
    filters = weight.dense().reshape(rows, -1, len(geometry.layers), *down, *across).transpose(0, 2, 3, 5, 1, 4, 6)
    widths = [(0, -size % format.channels if axis == 4 else 0) for axis, size in enumerate(filters.shape)]
    return Matrix(np.pad(filters, widths).reshape(rows, -1))


def _has_blocks(pattern: Pattern, size: int) -> bool:
    """Whether blocks of so many rows are fuller than chance makes them. Dense storage skips whole rows itself."""
    chance = max(1 / size, 1 - pattern.sparsity)
    return pattern.kind != "channel" and pattern.block_fill.get((size, 1), 0) > 1.2 * chance
