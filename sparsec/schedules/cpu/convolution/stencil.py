"""Depthwise convolutions and pools: each output channel is a window slid over one input channel.

A block of output rows is one vector wide. Each input row is loaded once and given to all the rows that it reaches.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from math import inf
from operator import add

from tvm import tirx

from sparsec.epilogues.sequence import Steps
from sparsec.formats.convolution.tiling import Pair, Window
from sparsec.schedules.cpu.convolution.edges import clamped_start, lanes_within, masked_load, store_before, within
from sparsec.schedules.cpu.convolution.results import Results
from sparsec.schedules.cpu.convolution.sizes import Depth, Sizes, declare_depth, declare_sizes
from sparsec.schedules.cpu.default.evaluate import extreme
from sparsec.schedules.cpu.default.work import spread
from sparsec.schedules.tir import Expr, Pointer, Register, divide, function, let, loop, remainder, splat, when

MOST_TAPS = 128  # the window is unrolled
MOST_STRIDE = 4
_UNROLLED_PRODUCTS = 200
_MOST_ROWS = 14
_PAIRED_ORDER = (0, 1, 4, 5, 2, 3, 6, 7)  # in which one AVX shuffle leaves every second pixel; its own inverse


@dataclass(frozen=True)
class Stencil:
    kind: str  # "depthwise", "max", "mean", or "padded_mean", which counts the padding
    window: Window
    lanes: int
    rows: int
    layers: range | None = None  # of the window, in a volume

    @staticmethod
    def fitted(kind: str, window: Window, output: Pair, lanes: int, layers: range | None = None) -> "Stencil":
        """The block that wastes least on an output of this size."""
        height, width = output
        most = min(max(_UNROLLED_PRODUCTS // window.taps, 1), _MOST_ROWS)
        rows = min(range(most, 0, -1), key=lambda rows: -(-height // rows) * (rows + 1))
        return Stencil(kind, window, min(lanes, 8) if width <= 8 else lanes, rows, layers)

    @property
    def order(self) -> Sequence[int]:
        """The pixel that each lane holds until the sums are stored."""
        paired = self.lanes == len(_PAIRED_ORDER) and self.window.strides[1] == 2
        return _PAIRED_ORDER if paired else range(self.lanes)


def can_slide(window: Window) -> bool:
    return window.taps <= MOST_TAPS and window.strides[1] <= MOST_STRIDE


@cache
def stencil_kernel(stencil: Stencil, steps: Steps) -> tirx.PrimFunc:
    """(*sizes, a volume's *depth, x, a depthwise weight, the steps' constants, *operands, y)."""
    window, depthwise = stencil.window, stencil.kind == "depthwise"
    with function("depthwise_convolution" if depthwise else f"{stencil.kind}_pool", (stencil, steps)) as f:
        sizes, depth = declare_sizes(f), declare_depth(f) if stencil.layers else Depth(1, 1, 0, 1)
        x, weight = f.pointer("x"), f.pointer("weight") if depthwise else None
        pixels, area = let(sizes.out_height * sizes.out_width), let(sizes.height * sizes.width)
        results = Results.declare(f, steps, sizes.outputs, depth.outputs * pixels)
        planes, multiplier = let(sizes.batch * sizes.outputs), let(divide(sizes.outputs, sizes.channels))
        with spread(planes, planes * results.plane * 2) as plane, loop(depth.outputs) as z:
            channel = let(remainder(plane, sizes.outputs))
            source = x + let(divide(plane, multiplier) * depth.inputs * area)
            own = results.at(channel, (plane - channel) * results.plane + z * pixels)

            def weights_of(layer: Expr) -> list[Expr]:
                return [
                    let(splat(weight[layer * window.taps + n], stencil.lanes)) for n in range(window.taps) if weight
                ]

            weights = [] if stencil.layers else weights_of(channel)
            constants = own.channel_constants(stencil.lanes)
            with loop(0, sizes.out_height, stencil.rows) as down, loop(0, sizes.out_width, stencil.lanes) as across:
                top = clamped_start(down, stencil.rows, sizes.out_height)
                left = clamped_start(across, stencil.lanes, sizes.out_width)

                def store(row: int, value: Expr) -> None:
                    pixel = let((top + row) * sizes.out_width + left)
                    with when(pixel < pixels):
                        finished = own.finished(value, constants, pixel, stencil.lanes)
                        store_before(own.y + pixel, finished, pixels - pixel)

                block = _Block(stencil, sizes, top, left)
                if not (layers := stencil.layers):
                    block.slide(source, weights, store)
                else:
                    with loop(len(layers)) as layer:
                        at = let(z * depth.stride - depth.pad + layer * layers.step)
                        with when(within(at, depth.inputs)):
                            block.slide(source + at * area, weights_of(channel * len(layers) + layer))
                    for row in range(stencil.rows):
                        store(row, block.result(row))
    return f.built


class _Block:
    def __init__(self, stencil: Stencil, sizes: Sizes[Expr], top: Expr, left: Expr) -> None:
        self._stencil, self._sizes, window = stencil, sizes, stencil.window
        self._top = let(top * window.strides[0] - sizes.pad_top)
        self._left = let(left * window.strides[1] - sizes.pad_left)
        self._neutral = -inf if stencil.kind == "max" else 0.0
        self._totals = [Register(splat(self._neutral, stencil.lanes)) for _ in range(stencil.rows)]
        self._columns = [across * window.dilations[1] for across in range(window.size[1])]
        stride, lanes = window.strides[1], stencil.lanes
        # Taps that differ by less than the stride are picked from the same loads.
        self._loads = {
            column: [column - column % stride + n * lanes for n in range(stride)] for column in self._columns
        }
        starts = sorted({start for own in self._loads.values() for start in own})
        self._masks = {start: lanes_within(self._left + start, sizes.width, lanes) for start in starts}

    def slide(self, plane: Pointer, weights: Sequence[Expr], store: Callable[[int, Expr], None] | None = None) -> None:
        """Add one input plane. Each row is stored as soon as it has all of it."""
        stencil, window, totals = self._stencil, self._stencil.window, self._totals
        corner = plane + let(self._top * self._sizes.width + self._left)
        combine = largest if stencil.kind == "max" else add
        readers: dict[int, list[tuple[int, int]]] = {}
        for row in range(stencil.rows):
            for down in range(window.size[0]):
                readers.setdefault(row * window.strides[0] + down * window.dilations[0], []).append((row, down))
        for offset, reached in sorted(readers.items()):
            with when(within(self._top + offset, self._sizes.height)):
                taps = self._taps(corner + offset * self._sizes.width)
                line = None if weights else let(reduce(combine, taps))
                for row, down in reached:
                    if line is not None:
                        totals[row].set(combine(totals[row].get(), line))
                    for weight, tap in zip(weights[down * window.size[1] :], taps, strict=False):
                        totals[row].add(weight * tap)
            for row, down in reached:
                if store and down == window.size[0] - 1:
                    store(row, self.result(row))

    def _taps(self, source: Pointer) -> list[Expr]:
        """What each column of the window sees in one input row."""
        padding, stride = self._neutral, self._stencil.window.strides[1]
        loaded = {start: let(masked_load(source + start, mask, padding)) for start, mask in self._masks.items()}
        return [
            let(_pick([loaded[start] for start in starts], [n * stride + column % stride for n in self._stencil.order]))
            for column, starts in self._loads.items()
        ]

    def result(self, row: int) -> Expr:
        stencil, window, lanes = self._stencil, self._stencil.window, self._stencil.lanes
        total = let(_pick([self._totals[row].get()], stencil.order))
        if stencil.kind == "padded_mean":
            return total * splat(1 / window.taps, lanes)
        if stencil.kind != "mean":
            return total
        rows = (self._top + row * window.strides[0] + down * window.dilations[0] for down in range(window.size[0]))
        height = reduce(add, (within(at, self._sizes.height).astype("float32") for at in rows))
        masks = (lanes_within(self._left + at, self._sizes.width, lanes, window.strides[1]) for at in self._columns)
        width = reduce(add, (tirx.Select(mask, splat(1.0, lanes), splat(0.0, lanes)) for mask in masks))
        return total / (width * splat(height, lanes))


def _pick(vectors: Sequence[Expr], picks: Sequence[int]) -> Expr:
    return vectors[0] if list(picks) == list(range(len(picks))) else tirx.Shuffle(list(vectors), list(picks))


def largest(first: Expr, second: Expr) -> Expr:
    """NaN if either is."""
    return extreme(first, second, largest=True)
