"""The tiles that a convolution may take, and how long each is predicted to take."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from sparsec.formats.convolution.csf import Csf
from sparsec.formats.convolution.tiling import Pair, Tiling, Window
from sparsec.formats.convolution.winograd import Winograd
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.convolution.product import register_groups
from sparsec.schedules.cpu.convolution.sizes import Depth, Sizes
from sparsec.schedules.cpu.convolution.staging import MOST_SHUFFLED_STRIDE
from sparsec.schedules.cpu.encodings.encoding import Encoding
from sparsec.sparsity.pattern import Pattern

CYCLES_PER_SECOND = 2.8e9  # of 3.2e9. In the rest a core waits for images, which no count here covers
_MOST_VECTORS = 14
_WINOGRAD_OUTPUTS = ((2, 1), (4, 1), (2, 2), (4, 2), (4, 4))
_FMA_LATENCY = 5  # on Zen 2; 4 on most others
_LOAD_CYCLES = 0.55
_WIDE_LOAD_CYCLES = 1.0  # of 64 bytes, in a plain dense tile. On Zen 5, other tiles were chosen worse by this price
_L2_BYTES_PER_CYCLE = 24
_TRANSFORM_CYCLES = 3  # for each vector of a term
_CONVERTING_CYCLES, _WIDENING_CYCLES = 7, 4  # for each vector of a 16-bit type: of pixels, and of sums
_EXPOSED = 0.3  # of the time to fetch from L2, what the arithmetic does not hide
_MEMORY_BYTES_PER_CYCLE = 5


@dataclass(frozen=True, eq=False)
class Work:
    """One call of a convolution, at the size that is planned for."""

    pattern: Pattern  # of one part of the window
    window: Window  # that part
    groups: int
    sizes: Sizes[int]
    depth: Depth[int]
    shifts: np.ndarray  # of the parts
    encoding: Encoding
    multiply: float  # cycles for one vector

    @property
    def batch(self) -> int:
        return self.sizes.batch * self.depth.outputs

    @property
    def output(self) -> Pair:
        return self.sizes.out_height, self.sizes.out_width

    @property
    def inputs(self) -> int:
        """Channels of one group."""
        return self.pattern.columns // self.window.taps


def tile_count(format: Csf | Winograd, batch: int, output: Pair) -> int:
    rows, columns = format.tiling.extent
    strips = math.ceil(output[0] / rows) * math.ceil(output[1] / (columns * format.spread))
    return math.ceil(batch * strips / format.tiling.strips)


def band_rows(format: Csf | Winograd, cpu: Cpu) -> int:
    """A band's sums take a quarter of the L2 cache. Where each band transforms the pixels anew, they may fill it."""
    fitting = cpu.l2_bytes // (4 * format.sums * format.tiling.lanes)
    return min(max(fitting if format.sums > format.tiling.vectors else fitting // 4, 8), 1024)


def tree_seconds(format: Csf, size: int, work: Work, cpu: Cpu) -> float:
    tiling = format.tiling
    whole = tiling.strips == 1 and all(side >= extent for side, extent in zip(work.output, tiling.extent, strict=True))
    storing = (2 if tiling.tall else 1) if whole else 3 * tiling.strips
    load = _WIDE_LOAD_CYCLES if cpu.lanes == 16 and format.is_dense else _LOAD_CYCLES
    product = _product_cycles(format, work.pattern, work, cpu, load)
    converting = tiling.channel_vectors * _CONVERTING_CYCLES * work.encoding.converts
    return _seconds(format, tiling, product, converting, storing * (tiling.lanes // cpu.lanes), size, work, cpu)


def winograd_seconds(format: Winograd, size: int, work: Work, cpu: Cpu) -> float:
    term, (down, across) = format.term, format.outputs
    product = format.terms * _product_cycles(term, format.term_pattern(work.pattern), work, cpu)
    transform = format.terms * term.tiling.channel_vectors * _TRANSFORM_CYCLES
    storing = format.terms / down * _TRANSFORM_CYCLES + 3 * max(across, format.tiling.strips)
    return _seconds(format, format.staging, product, transform, storing, size, work, cpu)


def _seconds(
    format: Csf | Winograd,
    tiling: Tiling,
    product: float,
    transform: float,
    storing: float,
    size: int,
    work: Work,
    cpu: Cpu,
) -> float:
    """From the cycles for a tile's product, to transform one input and to store one vector, and the weight's bytes.

    A core does two multiply-adds, two vector loads and one store in a cycle.
    """
    pattern, stride = work.pattern, tiling.window.strides[1]
    staging = transform + tiling.channel_vectors * (
        max(tiling.strips, tiling.lanes // cpu.lanes) * 1.5 * stride
        if stride <= MOST_SHUFFLED_STRIDE
        else 2 * tiling.lanes
    )
    bands = work.groups * math.ceil(pattern.rows / work.groups / band_rows(format, cpu))
    part = product + bands * (work.inputs * staging + 100)
    tile = _seen_parts(work, format.tiling) * part + pattern.rows * tiling.vectors * storing
    cycles = tile_count(format, work.batch, work.output) * tile
    return math.hypot(cycles, size / _MEMORY_BYTES_PER_CYCLE) / CYCLES_PER_SECOND


@lru_cache(maxsize=1)  # a tiling's formats are priced one after another
def _seen_parts(work: Work, tiling: Tiling) -> float:
    """How many the mean tile multiplies. The others lie wholly in the padding."""
    if len(work.shifts) == 1:
        return 1
    sizes, depth, seen = work.sizes, work.depth, np.ones(len(work.shifts))
    axes = zip(
        (depth.inputs, sizes.height, sizes.width),
        (depth.outputs, *work.output),
        (depth.pad, sizes.pad_top, sizes.pad_left),
        (depth.stride, *tiling.window.strides),
        (1, *tiling.extent),
        (1, tiling.reach[0], tiling.reach[1] + tiling.extent[1] * (tiling.strips - 1)),
        work.shifts.T,
        strict=True,
    )
    for size, outputs, pad, stride, extent, reach, shifts in axes:
        starts = (
            np.arange(0, max(outputs, 1), extent).clip(0, max(outputs - extent, 0))[:, None] * stride - pad + shifts
        )
        seen *= ((starts > -reach) & (starts < size)).mean(axis=0)
    return max(float(seen.sum()), 1)


def _product_cycles(format: Csf, pattern: Pattern, work: Work, cpu: Cpu, load: float = _LOAD_CYCLES) -> float:
    """For one tile of pixels."""
    tiling, rows, encoding = format.tiling, format.row_multiple, work.encoding
    vector_bytes, groups = 4 * cpu.lanes, [len(group) for group in register_groups(format, encoding, cpu)]
    slices = work.groups * math.ceil(pattern.rows / work.groups / rows) * format.tiles(pattern.columns)
    steps = format.entries(pattern) / format.height
    # Sorted lengths fall by about five deviations over a tile, and a slice pads its members to the longest.
    steps += (format.height - 1) / format.height * 2.5 * math.sqrt(steps / slices) * format.tiles(pattern.columns)
    if format.is_dense:
        steps = max(steps, slices / format.tiles(pattern.columns) * pattern.columns * (not pattern.empty_rows))
    staged = tiling.staged_vectors(format.channels) * vector_bytes
    missed = max(1 - 0.8 * cpu.l1_bytes / staged, 0)

    def step_cycles(vectors: int) -> float:
        loads = format.height * (vectors + format.block + 0.5)
        issue = max(rows * vectors * work.multiply * 1.04, loads * load, _FMA_LATENCY * 1.04 * encoding.in_place)
        return issue + missed * format.height * vectors * vector_bytes / _L2_BYTES_PER_CYCLE * _EXPOSED

    keeping = 4 * tiling.lanes / _L2_BYTES_PER_CYCLE + _WIDENING_CYCLES * (not encoding.in_place)
    sums = slices * (rows * tiling.vectors * keeping + 14 * len(groups))
    return steps * sum(map(step_cycles, groups)) + sums


def tilings(work: Work, cpu: Cpu) -> Iterator[Tiling]:
    """For each number of pieces that an axis can be cut into, the tile that overlaps least."""
    (height, width), lanes = work.output, work.encoding.tokens(cpu)
    for vectors in _even_pieces(math.ceil(width / lanes)):
        yield Tiling(work.window, lanes, vectors, tall=False)
    heights = sorted({*_even_pieces(height), *(piece + piece % 2 for piece in _even_pieces(height))})
    for strips in (1, 2, 4) if height > 1 else ():
        for vectors in heights if lanes // strips >= 4 else ():
            yield Tiling(work.window, lanes, vectors, strips)


def winograds(work: Work, cpu: Cpu) -> Iterator[Winograd]:
    """With a block of one row, which the caller replaces."""
    for outputs in filter(partial(Winograd.suits, work.window), _WINOGRAD_OUTPUTS):
        pieces = sorted({2, *_even_pieces(math.ceil(work.output[0] / outputs[0]))})
        for strips, vectors in itertools.product((1, 2, 4), pieces):
            if cpu.lanes // strips >= 4 and vectors * outputs[0] <= _MOST_VECTORS + 2:
                format = Winograd(Tiling(work.window, cpu.lanes, vectors * outputs[0], strips), 1, 1, outputs)
                for channels in channel_tiles(format.term.tiling, work, cpu):
                    yield replace(format, channels=channels)


def _even_pieces(size: int) -> list[int]:
    sizes = sorted({math.ceil(size / math.ceil(size / most)) for most in range(1, _MOST_VECTORS + 1)})
    return [piece for piece in sizes if piece > 2 or piece == 1 or size < 8]


def channel_tiles(tiling: Tiling, work: Work, cpu: Cpu) -> list[int]:
    """Equal tiles that about fill the L1 cache, or give some of it up for longer rows, and are accurate enough."""
    channel_bytes, inputs = tiling.channel_vectors * cpu.lanes * 4, work.inputs
    accurate = work.encoding.longest_tile(work.pattern.live_density) / tiling.window.taps
    limits = (min(max(int(share * cpu.l1_bytes) // channel_bytes, 1), accurate) for share in (0.8, 1.1, 1.6, 3))
    return sorted({math.ceil(inputs / math.ceil(inputs / int(most))) for most in limits if most >= 1})
