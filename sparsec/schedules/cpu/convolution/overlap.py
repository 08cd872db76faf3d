"""Sum the overlapping windows that a transposed convolution's pixels spread over its output."""

from functools import cache
from math import prod

from tvm import tirx

from sparsec.schedules.cpu.convolution.edges import lanes_within, masked_load, store_before, within
from sparsec.schedules.cpu.default.work import spread, unravel
from sparsec.schedules.tir import Register, divide, function, let, loop, remainder, scratch, splat, when

MOST_PHASES = 16  # a row's pixels are summed by their place in the stride, each in a register
MOST_COLUMNS = 64  # of the window, which are unrolled


@cache
def overlap_kernel(
    window: tuple[int, ...], strides: tuple[int, ...], dilations: tuple[int, ...], lanes: int
) -> tirx.PrimFunc:
    """(planes, *places, *output image, *leading pads, [planes][*window][*places], y), with three axes each."""
    stride = strides[2]
    with function("sum_windows", (window, strides, dilations, lanes)) as f:
        planes = f.integer("planes")
        places, result, pads = ([f.integer(name) for _ in range(3)] for name in ("places", "extent", "pad"))
        columns, y, width = f.pointer("columns"), f.pointer("y"), result[2]
        first, skipped, count = let(divide(pads[2], stride)), let(remainder(pads[2], stride)), let(prod(places))
        rows = let(planes * result[0] * result[1])
        with spread(rows, rows * width * 4) as number:
            (plane, *at), line = unravel(number, [planes, *result[:2]]), scratch(width + (lanes + 1) * stride + lanes)
            # The rows of the windows that fall on this row.
            starts, found = scratch(window[0] * window[1], "int64"), Register(0 * width)
            with loop(window[0]) as layer, loop(window[1]) as row:
                offsets = [let(at[axis] + pads[axis] - tap * dilations[axis]) for axis, tap in enumerate((layer, row))]
                own = [let(divide(offset, step)) for offset, step in zip(offsets, strides, strict=False)]
                hits = (tirx.And(within(own[a], places[a]), own[a] * strides[a] == offsets[a]) for a in range(2))
                with when(tirx.And(*hits)):
                    tap = ((plane * window[0] + layer) * window[1] + row) * window[2]
                    starts[found.get()] = tap * count + (own[0] * places[1] + own[1]) * places[2]
                    found.add(1)
            with loop(0, width + skipped, lanes * stride) as done:
                place, phases = let(first + divide(done, stride)), [Register(splat(0.0, lanes)) for _ in range(stride)]
                shifts = [divmod(tap * dilations[2], stride) for tap in range(window[2])]
                masks = {back: lanes_within(place - back, places[2], lanes) for back, _ in shifts}
                with loop(let(found.get())) as hit:
                    source = columns + let(starts[hit] + place)
                    for tap, (back, phase) in enumerate(shifts):
                        phases[phase].add(masked_load(source + (tap * count - back), masks[back]))
                order = [pixel % stride * lanes + pixel // stride for pixel in range(lanes * stride)]
                line[done] = tirx.Shuffle([phase.get() for phase in phases], order)
            with loop(0, width, lanes) as done:
                store_before(y + number * width + done, line.load(skipped + done, lanes), width - done)
    return f.built
