"""A method for each format on token panels: its tiles, its way through its storage, and its product."""

import math
from dataclasses import replace
from typing import Any, ClassVar

from sparsec.costs.cost_model import Work
from sparsec.costs.panels import Walk, bands_of
from sparsec.formats.csr import Csr
from sparsec.formats.dense import Dense
from sparsec.formats.ell import Ell
from sparsec.formats.hyb import Hyb
from sparsec.formats.interleaved import Interleaved
from sparsec.formats.n_of_m import NOfM
from sparsec.formats.register_tiles import RegisterTiles
from sparsec.formats.sliced import Bsr, Sell, Sliced
from sparsec.methods.cpu.panels import PanelProduct
from sparsec.passes.select.site import Site
from sparsec.schedules.cpu.encodings.encoding import Encoding
from sparsec.schedules.cpu.encodings.widened import Widened
from sparsec.schedules.cpu.panels import PANEL
from sparsec.schedules.cpu.products import csr, dense, ell, interleaved, n_of_m, register_tiles, sliced
from sparsec.sparsity.pattern import Pattern

_TILE_MULTIPLE = 16  # of every block's width and every group's size
_BYTE_TILE = 240  # the widest whose indices are bytes
_GROUPS = ((1, 4), (2, 4), (1, 8), (2, 8), (4, 8), (2, 16), (4, 16), (8, 16))
_DECODING = 1.2  # an N:M position takes a shift and a mask more than a plain index
_SHARING_DENSITY = 0.15  # below it, rows have too few columns in common to repay the matching
_GATHERING_DENSITY = 0.35  # above it, interleaved slices measured slower than dense or register tiles


class _Tiled(PanelProduct):
    """A slice has eight sums. A tile of activations fits the L1 cache, or is wider where rows have few entries."""

    has_tiles = True

    @property
    def height(self) -> int:
        return max(self.cpu.lanes // 8, 1)

    @property
    def held(self) -> int:
        return min(self.cpu.l1_bytes // (4 * PANEL), 256)

    def tile(self, eighths: int) -> int:
        """So much of the L1 cache."""
        return max(self.held * eighths // (8 * _TILE_MULTIPLE), 1) * _TILE_MULTIPLE

    def formats_in(self, encoding: Encoding, pattern: Pattern) -> list[Any]:
        """Each of its formats once, with the tile that suits the number type."""
        own = super().formats_in(encoding, pattern)
        return list(dict.fromkeys(replace(format, tile=self.tile_for(encoding, pattern)) for format in own))

    def variants(self, format: Any) -> list[Any]:
        tiles = {round(format.tile * factor / _TILE_MULTIPLE) * _TILE_MULTIPLE for factor in (0.5, 0.75, 1.25, 1.75)}
        return [replace(format, tile=tile) for tile in sorted(tiles - {0, format.tile})]


class DensePanels(_Tiled):
    multiply = staticmethod(dense.multiply)

    def formats(self, threads: int) -> list[Dense]:
        return [Dense(height=4 if self.cpu.registers == 16 else 6, tile=self.tile(6))]

    def candidates(self, site: Site) -> list[Dense]:
        """Two or four vectors of tokens are taken two at a time, and four rows of those are too few sums."""
        (usual,) = self.formats(site.threads)
        in_pairs = site.varies == "fixed" and math.ceil(site.tokens / self.cpu.lanes) in (2, 4)
        return [replace(usual, height=6) if in_pairs else usual]

    def walk(self, format: Dense, pattern: Pattern, vectors: int) -> Walk:
        size, passes = format.values(pattern), pattern.rows * math.ceil(pattern.columns / format.tile)
        height = max(min(format.height, pattern.rows), 1)
        return Walk(size, size / height, 0, passes, passes / height, height, height, format.tile)

    def variants(self, format: Dense) -> list[Dense]:
        return [*super().variants(format), *(replace(format, height=rows) for rows in (4, 6) if rows != format.height)]


class CsrPanels(PanelProduct):
    multiply = staticmethod(csr.multiply)

    def formats(self, threads: int) -> list[Csr]:
        return [Csr("uint16"), Csr("int32")]

    def walk(self, format: Csr, pattern: Pattern, vectors: int) -> Walk:
        count, rows = pattern.nonzeros, pattern.rows
        return Walk(count, count, count, rows, rows, 1, 1, pattern.columns)


class _Sliced(_Tiled):
    multiply: ClassVar[Any] = staticmethod(sliced.multiply)

    def walk(self, format: Sliced, pattern: Pattern, vectors: int) -> Walk:
        (tall, wide), blocks, segments = format.block, format.blocks(pattern), format.segments(pattern)
        loops, rows = segments / format.height, format.height * tall
        walk = Walk(format.values(pattern), blocks * wide, blocks, segments * tall, loops, rows, tall, format.tile)
        return replace(walk, bundle=sliced.bundle_of(format, vectors, Widened().chains))


class SellPanels(_Sliced):
    def formats(self, threads: int) -> list[Sell]:
        return [Sell(height=self.height, tile=tile) for tile in (self.tile(7), _BYTE_TILE, 4 * self.held)]

    def formats_in(self, encoding: Encoding, pattern: Pattern) -> list[Any]:
        wide = self.tile_for(encoding, pattern, 2)
        return list(
            dict.fromkeys(
                each for own in super().formats_in(encoding, pattern) for each in (own, replace(own, tile=wide))
            )
        )

    def variants(self, format: Sell) -> list[Sell]:
        return [*super().variants(format), replace(format, height=format.height + 1)]


class BsrPanels(_Sliced):
    def formats(self, threads: int) -> list[Bsr]:
        full = self.tile(7)
        return [
            Bsr(block=(1, 4), height=self.height, tile=full),
            *(Bsr(block=block, tile=tile) for block in ((2, 1), (2, 2)) for tile in (full, _BYTE_TILE)),
            *(Bsr(block=block, tile=tile) for block in ((4, 1), (4, 4)) for tile in (full, 512)),
        ]


class InterleavedPanels(_Sliced):
    multiply = staticmethod(interleaved.multiply)

    def takes(self, site: Site) -> bool:
        return super().takes(site) and site.single_calls > 0 and site.pattern.live_density <= _GATHERING_DENSITY

    def formats(self, threads: int) -> list[Interleaved]:
        return [Interleaved(tile=tile) for tile in (self.tile(7), _BYTE_TILE)]

    def refusal_in(self, encoding: Encoding) -> str:
        return "its kernel for one token gathers fp32 inputs, and has no scales"

    def work(self, site: Site, format: Interleaved, tokens: int, density: float = 1.0) -> Work:
        if tokens > 1:
            return super().work(site, format, tokens)
        pattern = site.pattern
        edges = {"input_line": pattern.columns * bands_of(pattern, self.cpu), "output_line": 3 * pattern.rows}
        gathers = {"gather_1": format.values(pattern), "scatter": format.segments(pattern)}
        return {"call": 1, "byte": self.bytes(site, format)} | gathers | edges

    def walk(self, format: Any, pattern: Pattern, vectors: int) -> Walk:
        walk, together = super().walk(format, pattern, vectors), interleaved.rows_together(format, vectors)
        return replace(walk, rows=together, loops=walk.passes / together)

    def variants(self, format: Interleaved) -> list[Interleaved]:
        return [variant for variant in super().variants(format) if variant.tile <= _BYTE_TILE]


class RegisterTilePanels(_Tiled):
    multiply = staticmethod(register_tiles.multiply)

    def formats(self, threads: int) -> list[RegisterTiles]:
        return [RegisterTiles(height=rows, tile=self.tile(6)) for rows in (2, 4)[: self.cpu.registers // 16]]

    def in_reserve(self, site: Site, format: RegisterTiles) -> bool:
        return site.pattern.live_density < _SHARING_DENSITY or super().in_reserve(site, format)

    def walk(self, format: RegisterTiles, pattern: Pattern, vectors: int) -> Walk:
        loads, passes, height = format.loads(pattern), format.segments(pattern), format.height
        surprises = passes * (height - 2) * math.sqrt(1 - pattern.live_density)
        return Walk(format.values(pattern), loads, loads, passes, passes, height, height, format.tile, surprises)


class EllPanels(_Tiled):
    multiply = staticmethod(ell.multiply)

    def formats(self, threads: int) -> list[Ell]:
        blocked = (Ell(block=block, tile=_BYTE_TILE) for block in ((4, 1), (4, 4)))
        return [Ell(height=self.height, tile=self.tile(6)), *blocked]

    def walk(self, format: Ell, pattern: Pattern, vectors: int) -> Walk:
        (tall, wide), slots, passes = format.block, format.slots(pattern), format.passes(pattern)
        loops, rows = passes / format.height, format.height * tall
        return Walk(format.values(pattern), slots * wide, slots, passes * tall, loops, rows, tall, format.tile)


class HybPanels(_Tiled):
    multiply = staticmethod(ell.multiply_hybrid)

    def formats(self, threads: int) -> list[Hyb]:
        return [Hyb(height=self.height, tile=self.tile(7))]

    def walk(self, format: Hyb, pattern: Pattern, vectors: int) -> Walk:
        slots, passes = format.values(pattern), format.head.passes(pattern) + format.tail_segments(pattern)
        return Walk(slots, slots, slots, passes, passes / format.height, format.height, 1, format.tile)


class NOfMPanels(_Tiled):
    multiply = staticmethod(n_of_m.multiply)

    def formats(self, threads: int) -> list[NOfM]:
        return [NOfM(n=n, m=m, height=self.height, tile=self.tile(6)) for n, m in _GROUPS]

    def walk(self, format: NOfM, pattern: Pattern, vectors: int) -> Walk:
        slots, passes = format.values(pattern), pattern.rows * math.ceil(pattern.columns / format.tile)
        return Walk(slots, slots, _DECODING * slots, passes, passes / format.height, format.height, 1, format.tile)

    def variants(self, format: NOfM) -> list[NOfM]:
        return [*super().variants(format), replace(format, height=format.height + 1)]
