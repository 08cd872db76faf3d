"""The formats that a convolution may take, each with its best tiles, and how long each is predicted to take."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from sparsec.formats.convolution.csf import Csf
from sparsec.formats.convolution.direct import Depthwise, Direct
from sparsec.formats.convolution.paired import TERMS, PairedRows
from sparsec.formats.convolution.tiling import Pair, Tiling, Window
from sparsec.formats.narrow import VALUE_BYTES
from sparsec.hardware import Cpu
from sparsec.offers import Offer
from sparsec.schedules.cpu.convolution.product import register_groups
from sparsec.schedules.cpu.convolution.stencil import can_slide
from sparsec.sparsity.pattern import Pattern

_CYCLES_PER_SECOND = 3.2e9
_OFFERS_PER_NAME = 4  # the tuner may measure them
_MOST_VECTORS = 14
_DENSE_BLOCKS = (2, 3, 4, 6)
_SPARSE_BLOCKS = (2, 4, 8)
_FMA_LATENCY = 4
_L2_BYTES_PER_CYCLE = 24
_EXPOSED = 0.3  # of the time to fetch from L2, what the arithmetic does not hide
_MEMORY_BYTES_PER_CYCLE = 6


@dataclass(frozen=True)
class Work:
    """One call of a convolution, at the size that is planned for."""

    pattern: Pattern
    window: Window | None  # None for more than two image axes
    groups: int
    batch: int
    output: Pair
    stored: str = "float32"

    @property
    def pixels(self) -> int:
        return self.batch * math.prod(self.output)

    @property
    def inputs(self) -> int:
        """Channels of one group."""
        assert self.window
        return self.pattern.columns // self.window.taps


def convolution_offers(work: Work, asked: str, cpu: Cpu) -> list[Offer]:
    pattern = work.pattern
    products = pattern.rows * pattern.columns * work.pixels / cpu.lanes
    if work.window is None:
        return [_direct(products, pattern, "it has more than two image axes")]
    if work.inputs == 1 and work.groups > 1 and can_slide(work.window):
        why = "a depthwise layer is limited by its pixels, not by its weights"
        return [Offer(Depthwise(), products / _CYCLES_PER_SECOND, Depthwise().bytes(pattern), remark=why)]
    by_name: dict[str, list[Offer]] = defaultdict(list)
    for format in _formats(work, asked, cpu):
        refusal = format.refusal(pattern)
        seconds = math.inf if refusal else predict_seconds(format, work, cpu)
        remark = "Winograd's method saves a third of the products" if isinstance(format, PairedRows) else None
        by_name[format.name].append(Offer(format, seconds, _bytes(format, work), refusal, remark=remark))
    offers = [offer for own in by_name.values() for offer in sorted(own, key=lambda o: o.seconds)[:_OFFERS_PER_NAME]]
    if all(offer.refusal for offer in offers if offer.format.name == "dense"):
        return [_direct(products, pattern, "its window is too large to stage")]
    return offers


def tile_count(tiling: Tiling, batch: int, output: Pair) -> int:
    strips = math.prod(math.ceil(size / extent) for size, extent in zip(output, tiling.extent, strict=True))
    return math.ceil(batch * strips / tiling.strips)


def band_rows(tiling: Tiling, cpu: Cpu) -> int:
    """The sums of a band take a quarter of the L2 cache."""
    return min(cpu.l2_bytes // (4 * 4 * tiling.vectors * tiling.lanes), 1024)


def predict_seconds(format: Csf | PairedRows, work: Work, cpu: Cpu) -> float:
    """A core does two multiply-adds, two vector loads and one store in a cycle."""
    tiling, pattern = format.tiling, work.pattern
    stride = tiling.window.strides[1]
    staging = tiling.channel_vectors * (tiling.strips * 1.5 * stride if stride <= 2 else 2 * tiling.lanes)
    whole = tiling.strips == 1 and all(size >= extent for size, extent in zip(work.output, tiling.extent, strict=True))
    if isinstance(format, Csf):
        product = _product_cycles(format, pattern, work.groups, cpu)
        storing = (2 if tiling.tall else 1) if whole else 3 * tiling.strips
    else:
        product = TERMS * _product_cycles(format.term, format.term_pattern(pattern), work.groups, cpu)
        staging += TERMS * format.term.tiling.channel_vectors * 3
        storing = 4 + 3 * tiling.strips
    bands = work.groups * math.ceil(pattern.rows / work.groups / band_rows(tiling, cpu))
    tile = product + bands * (work.inputs * staging + 100) + pattern.rows * tiling.vectors * storing
    cycles = tile_count(tiling, work.batch, work.output) * tile
    return max(cycles, _bytes(format, work) / _MEMORY_BYTES_PER_CYCLE) / _CYCLES_PER_SECOND


def _product_cycles(format: Csf, pattern: Pattern, parts: int, cpu: Cpu) -> float:
    """For one tile of pixels, and a weight whose rows are in this many separate parts."""
    tiling, rows = format.tiling, format.row_multiple
    vector_bytes, groups = 4 * tiling.lanes, [len(group) for group in register_groups(format, cpu)]
    slices = parts * math.ceil(pattern.rows / parts / rows) * format.tiles(pattern.columns)
    steps = format.entries(pattern) / format.height
    # Sorted lengths fall by about five deviations over a tile, and a slice pads its members to the longest.
    steps += (format.height - 1) / format.height * 2.5 * math.sqrt(steps / slices) * format.tiles(pattern.columns)
    if format.family == "dense":
        steps = max(steps, slices / format.tiles(pattern.columns) * pattern.columns * (not pattern.empty_rows))
    staged = tiling.staged_vectors(format.channels) * vector_bytes
    missed = max(1 - 0.8 * cpu.l1_bytes / staged, 0)

    def step_cycles(vectors: int) -> float:
        loads = format.height * (vectors + format.block + 0.5)
        issue = max(rows * vectors / 2 * 1.04, loads / 2 * 1.1, _FMA_LATENCY * 1.15)
        return issue + missed * format.height * vectors * vector_bytes / _L2_BYTES_PER_CYCLE * _EXPOSED

    sums = slices * (rows * tiling.vectors * vector_bytes / _L2_BYTES_PER_CYCLE + 14 * len(groups))
    return steps * sum(map(step_cycles, groups)) + sums


def _bytes(format: Csf | PairedRows, work: Work) -> int:
    values = format.entries(work.pattern) * format.block if isinstance(format, Csf) else 0
    return format.bytes(work.pattern) - round(values * (4 - VALUE_BYTES[work.stored]))


def _direct(products: float, pattern: Pattern, why: str) -> Offer:
    remark = f"it runs as plain dense loops, since {why}"
    return Offer(Direct(), 4 * products / _CYCLES_PER_SECOND, Direct().bytes(pattern), remark=remark)


def _formats(work: Work, asked: str, cpu: Cpu) -> Iterator[Csf | PairedRows]:
    pattern = work.pattern
    blocks = [size for size in _SPARSE_BLOCKS if asked.startswith("bsr") or _has_blocks(pattern, size)]
    for tiling in _tilings(work, cpu):
        for channels in _channel_tiles(tiling, work.inputs, cpu):
            plain = Csf(tiling, channels, family="sell" if asked == "sell" else "csf")
            yield from (replace(plain, height=height) for height in (1, 2) if height * tiling.vectors < cpu.registers)
            yield from (replace(plain, block=block, family="bsr") for block in blocks)
            yield from (replace(plain, block=block, family="dense") for block in _DENSE_BLOCKS)
        # The transformed filters would not be exact in a narrower type.
        if tiling.tall and tiling.vectors % 2 == 0 and PairedRows.suits(tiling.window) and work.stored == "float32":
            for channels in _channel_tiles(PairedRows(tiling, 1, 1).term.tiling, work.inputs, cpu):
                yield from (PairedRows(tiling, channels, block) for block in _DENSE_BLOCKS)
        if asked == "csr":
            yield Csf(tiling, work.inputs, family="csr")


def _has_blocks(pattern: Pattern, size: int) -> bool:
    """Whether blocks of so many rows are fuller than chance makes them. Dense storage skips whole rows itself."""
    chance = max(1 / size, 1 - pattern.sparsity)
    return pattern.kind != "channel" and pattern.block_fill.get((size, 1), 0) > 1.2 * chance


def _tilings(work: Work, cpu: Cpu) -> Iterator[Tiling]:
    """For each number of pieces that an axis can be cut into, the tile that overlaps least."""
    assert work.window
    height, width = work.output
    for vectors in _even_pieces(math.ceil(width / cpu.lanes)):
        yield Tiling(work.window, cpu.lanes, vectors, tall=False)
    heights = sorted({*_even_pieces(height), *(piece + piece % 2 for piece in _even_pieces(height))})
    for strips in (1, 2, 4) if height > 1 else ():
        for vectors in heights if cpu.lanes // strips >= 4 else ():
            yield Tiling(work.window, cpu.lanes, vectors, strips)


def _even_pieces(size: int) -> list[int]:
    sizes = sorted({math.ceil(size / math.ceil(size / most)) for most in range(1, _MOST_VECTORS + 1)})
    return [piece for piece in sizes if piece > 2 or piece == 1 or size < 8]


def _channel_tiles(tiling: Tiling, inputs: int, cpu: Cpu) -> list[int]:
    """Equal tiles that about fill the L1 cache, or that give some of it up for longer rows."""
    channel_bytes = tiling.channel_vectors * tiling.lanes * 4
    limits = (max(int(share * cpu.l1_bytes) // channel_bytes, 1) for share in (0.8, 1.1, 1.6, 3))
    return sorted({math.ceil(inputs / math.ceil(inputs / most)) for most in limits})
