"""Plain loops for the convolutions that the tiled kernel cannot take, such as those of four image axes."""

from contextlib import ExitStack
from math import prod

from sparsec.epilogues.sequence import Steps
from sparsec.schedules.cpu.convolution.edges import within
from sparsec.schedules.cpu.convolution.results import Results
from sparsec.schedules.cpu.default.work import larger, spread, unravel
from sparsec.schedules.tir import Function, ceil_div, divide, kernel, let, loop, scratch, smaller, splat, when


@kernel("direct_convolution")
def direct_kernel(
    f: Function, window: tuple[int, ...], strides: tuple[int, ...], dilations: tuple[int, ...], steps: Steps
) -> None:
    """(batch, channels, outputs, groups, *image, *output image, *leading pads, x, weight, constants, *operands, y)."""
    batch, channels, outputs, groups = f.integers("batch", "channels", "outputs", "groups")
    image, extents, pads = ([f.integer(name) for _ in window] for name in ("size", "extent", "pad"))
    x, weight = f.pointer("x"), f.pointer("weight")
    results = Results.declare(f, steps, outputs, prod(extents))
    inputs, width = let(divide(channels, groups)), extents[-1]
    grid = [batch, outputs, *extents[:-1]]
    with spread(prod(grid), prod(grid) * width * inputs * prod(window)) as line:
        number, output, *position = unravel(line, grid)
        sums = scratch(width)
        with loop(width) as at:
            sums[at] = splat(0.0, 1)
        with loop(inputs) as channel, loop(prod(window)) as tap, ExitStack() as inside:
            places = zip(unravel(tap, window), dilations, pads, strict=True)
            *shifts, shift = (let(place * dilation - pad) for place, dilation, pad in places)
            row = number * channels + divide(output * groups, outputs) * inputs + channel
            for axis, at in enumerate(position):
                place = let(at * strides[axis] + shifts[axis])
                inside.enter_context(when(within(place, image[axis])))
                row = row * image[axis] + place
            source = x + let(row * image[-1] + shift)
            factor = let(weight[(output * inputs + channel) * prod(window) + tap])
            first, end = (let(ceil_div(larger(edge - shift, 0), strides[-1])) for edge in (0, image[-1]))
            with loop(first, smaller(end, width)) as at:
                sums[at] = sums[at] + factor * source[at * strides[-1]]
        own = results.at(output, line * width - output * results.plane)
        constants = own.channel_constants(1)
        with loop(width) as at:
            own.y[at] = own.finished(sums[at], constants, at, 1)
