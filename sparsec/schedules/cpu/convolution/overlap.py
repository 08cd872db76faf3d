"""Sum the overlapping windows that a transposed convolution's pixels spread over its output."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from tvm import tirx

from sparsec.schedules.cpu.convolution.edges import lanes_within, masked_load, store_before, within
from sparsec.schedules.cpu.default.work import larger, spread, unravel
from sparsec.schedules.cpu.panel_edges import transpose_routine
from sparsec.schedules.tir import (
    Expr,
    Function,
    Pointer,
    Register,
    ceil_div,
    divide,
    either,
    invoke,
    kernel,
    let,
    loop,
    prefetch,
    remainder,
    scratch,
    smaller,
    splat,
    when,
)

_MOST_PHASES = 16  # a row's pixels are summed by their place in the stride, each in a register
_MOST_COLUMNS = 64  # of the window, which are then unrolled
_ROWS_TOGETHER = 8
_PLACES_TOGETHER = _LINE = 16


@kernel("sum_windows")
def overlap_kernel(
    f: Function, window: tuple[int, ...], strides: tuple[int, ...], dilations: tuple[int, ...], lanes: int
) -> None:
    """(planes, *places, *output image, *leading pads, [planes][*window][*places], y), with three axes each."""
    planes = f.integer("planes")
    places, image, pads = ([f.integer(n) for _ in range(3)] for n in ("places", "extent", "pad"))
    columns, y, count = f.pointer("columns"), f.pointer("y"), let(prod(places))
    if strides[2] > _MOST_PHASES or window[2] > _MOST_COLUMNS:
        with spread(planes, planes * count * prod(window)) as plane:
            own = columns + let(plane * count * prod(window)), y + let(plane * prod(image))
            _scatter(*own, (window, strides, dilations), places, image, pads)
    else:
        _gather(columns, y, (window, strides, dilations), places, image, pads, planes, lanes)


def _gather(
    columns: Pointer,
    y: Pointer,
    shape: Sequence[Sequence[int]],
    places: Sequence[Expr],
    image: Sequence[Expr],
    pads: Sequence[Expr],
    planes: Expr,
    lanes: int,
) -> None:
    """Each row of the output is written once."""
    (window, strides, dilations), (depth, height, width), count = shape, image, let(prod(places))
    runs = let(ceil_div(height, _ROWS_TOGETHER))
    with spread(planes * depth * runs, planes * depth * height * width * 4) as number:
        (plane, z, run), starts = unravel(number, [planes, depth, runs]), scratch(window[0] * window[1], "int64")
        with loop(run * _ROWS_TOGETHER, smaller((run + 1) * _ROWS_TOGETHER, height)) as at:
            found = Register(0 * width)
            with loop(window[0]) as layer, loop(window[1]) as tap:
                offsets = let(z + pads[0] - layer * dilations[0]), let(at + pads[1] - tap * dilations[1])
                own = [let(divide(offset, step)) for offset, step in zip(offsets, strides, strict=False)]
                hits = (tirx.And(within(own[a], places[a]), own[a] * strides[a] == offsets[a]) for a in range(2))
                with when(tirx.And(*hits)):
                    first = ((plane * window[0] + layer) * window[1] + tap) * window[2]
                    starts[found.get()] = first * count + (own[0] * places[1] + own[1]) * places[2]
                    found.add(1)
            target = y + let(((plane * depth + z) * height + at) * width)
            row = _Row(window[2], strides[2], dilations[2], lanes, columns, starts, let(found.get()), count)
            row.gather(target, width, places[2], pads[2])


@dataclass(frozen=True)
class _Row:
    """One row of the output, and the rows of the windows that fall on it."""

    taps: int
    stride: int
    dilation: int
    lanes: int
    columns: Pointer
    starts: Pointer
    hits: Expr
    pitch: Expr  # from one tap's values to the next's

    def gather(self, y: Pointer, width: Expr, places: Expr, pad: Expr) -> None:
        stride, lanes, span = self.stride, self.lanes, self.stride * self.lanes
        shifts = [divmod(tap * self.dilation, stride) for tap in range(self.taps)]
        order, edge = [pixel % stride * lanes + pixel // stride for pixel in range(span)], scratch(span + lanes)
        with loop(0 - remainder(pad, stride), width, span) as left:
            place, phases = let(divide(left + pad, stride)), [Register(splat(0.0, lanes)) for _ in range(stride)]
            masks = {back: lanes_within(place - back, places, lanes) for back, _ in shifts}
            with loop(self.hits) as hit:
                source = self.columns + let(self.starts[hit] + place)
                for tap, (back, phase) in enumerate(shifts):
                    phases[phase].add(masked_load(source + (tap * self.pitch - back), masks[back]))
            pixels = let(tirx.Shuffle([phase.get() for phase in phases], order))

            def inside() -> None:
                y[left] = pixels

            def at_edge() -> None:
                edge[0], end = pixels, let(smaller(left + span, width))
                with loop(larger(left, 0), end, lanes) as at:
                    store_before(y + at, edge.load(at - left, lanes), end - at)

            either(tirx.And(left >= 0, left + span <= width), inside, at_edge)


def _scatter(
    columns: Pointer,
    y: Pointer,
    shape: Sequence[Sequence[int]],
    places: Sequence[Expr],
    image: Sequence[Expr],
    pads: Sequence[Expr],
) -> None:
    """For long windows: transpose some places' rows of taps, so that each is added to one plane as vectors."""
    (window, strides, dilations), count = shape, let(prod(places))
    with loop(prod(image)) as at:
        y[at] = splat(0.0, 1)
    turned = scratch(_PLACES_TOGETHER * window[2])
    with loop(window[0]) as layer, loop(window[1]) as tap, loop(0, count, _PLACES_TOGETHER) as first:
        source, some = (
            columns + ((layer * window[1] + tap) * window[2] * count + first),
            let(smaller(count - first, _PLACES_TOGETHER)),
        )
        invoke(transpose_routine(), source, count, turned, window[2], window[2], some)
        with loop(some) as number:
            with loop(0, window[2], _LINE) as at:  # the next row of taps, in order, which the transposition is not
                prefetch(source + (window[2] * (count + first + number) - first + at))
            axes = zip(unravel(first + number, places), strides, (layer, tap, 0), dilations, pads, strict=True)
            z, row, left = (let(place * stride + own * dilation - pad) for place, stride, own, dilation, pad in axes)
            with when(tirx.And(within(z, image[0]), within(row, image[1]))):
                target = y + let((z * image[1] + row) * image[2] + left)
                start, end = (let(ceil_div(larger(edge - left, 0), dilations[2])) for edge in (0, image[2]))
                with loop(start, smaller(end, window[2])) as at:
                    target[at * dilations[2]] = target[at * dilations[2]] + turned[number * window[2] + at]
