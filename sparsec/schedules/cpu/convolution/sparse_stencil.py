"""A depthwise convolution that visits only the taps whose weights are not zero.

Each plane is copied with its padding, so that a tap is one offset, whatever the pixel.
"""

from sparsec.epilogues.sequence import Steps
from sparsec.formats.convolution.tiling import Window
from sparsec.schedules.cpu.convolution.edges import clamped_start, lanes_within, masked_load, store_before
from sparsec.schedules.cpu.convolution.results import Results
from sparsec.schedules.cpu.convolution.sizes import Sizes, declare_sizes
from sparsec.schedules.cpu.default.work import larger, spread
from sparsec.schedules.tir import (
    Expr,
    Function,
    Pointer,
    Register,
    ceil_div,
    divide,
    index,
    kernel,
    let,
    loop,
    remainder,
    scratch,
    smaller,
    splat,
    when,
)

_SUMS = 8


def block_rows(height: int) -> int:
    """The height of the blocks that waste least on an output of this height."""
    return min(range(_SUMS, 0, -1), key=lambda rows: -(-height // rows) * (rows + 1))


@kernel("sparse_depthwise_convolution")
def sparse_stencil_kernel(f: Function, window: Window, rows: int, lanes: int, steps: Steps) -> None:
    """(*sizes, x, the weight's *CSR arrays, the steps' constants, *operands, y), for a stride of 1 along the rows."""
    vectors, stride = _SUMS // rows, window.strides[0]
    reach = [(taps - 1) * dilation for taps, dilation in zip(window.size, window.dilations, strict=True)]
    sizes, x = declare_sizes(f), f.pointer("x")
    starts, taps, values = f.pointer("starts", "int32"), f.pointer("taps", "uint16"), f.pointer("values")
    pixels = let(sizes.out_height * sizes.out_width)
    results = Results.declare(f, steps, sizes.outputs, pixels)
    planes, multiplier = let(sizes.batch * sizes.outputs), let(divide(sizes.outputs, sizes.channels))
    height = let((larger(sizes.out_height, rows) - 1) * stride + reach[0] + 1)
    pitch = let(ceil_div(larger(sizes.out_width, lanes) + reach[1], lanes) * lanes)
    with spread(planes, planes * pixels * 2) as plane:
        channel, padded, offsets = (
            let(remainder(plane, sizes.outputs)),
            scratch(height * pitch),
            scratch(window.taps, "int64"),
        )
        _pad(x + let(divide(plane, multiplier) * sizes.height * sizes.width), padded, sizes, height, pitch, lanes)
        first = let(index(starts[channel]))
        count = let(index(starts[channel + 1]) - first)
        with loop(count) as entry:
            down, across = (part(index(taps[first + entry]), window.size[1]) for part in (divide, remainder))
            offsets[entry] = down * window.dilations[0] * pitch + across * window.dilations[1]
        own = results.at(channel, (plane - channel) * pixels)
        constants = own.channel_constants(lanes)
        with loop(0, sizes.out_height, rows) as down, loop(0, sizes.out_width, vectors * lanes) as across:
            top = clamped_start(down, rows, sizes.out_height)
            lefts = [clamped_start(across + number * lanes, lanes, sizes.out_width) for number in range(vectors)]
            sums = [(let(top + row), left, Register(splat(0.0, lanes))) for row in range(rows) for left in lefts]
            corners = [let(row * stride * pitch + left) for row, left, _ in sums]
            with loop(count) as entry:
                source, weight = padded + let(offsets[entry]), let(splat(values[first + entry], lanes))
                for corner, (_, _, total) in zip(corners, sums, strict=True):
                    total.add(weight * source.load(corner, lanes))
            for row, left, total in sums:  # in order, as a row narrower than a vector spills into the next
                pixel = let(row * sizes.out_width + left)
                with when(pixel < pixels):
                    store_before(own.y + pixel, own.finished(total.get(), constants, pixel, lanes), pixels - pixel)


def _pad(plane: Pointer, padded: Pointer, sizes: Sizes[Expr], height: Expr, pitch: Expr, lanes: int) -> None:
    first, end = (let(smaller(sizes.pad_top + edge, height)) for edge in (0, sizes.height))
    with loop(0, pitch, lanes) as column:
        mask = lanes_within(column - sizes.pad_left, sizes.width, lanes)
        source = plane + let(column - sizes.pad_left - sizes.pad_top * sizes.width)
        for start, stop in ((0, first), (end, height)):
            with loop(start, stop) as row:
                padded[row * pitch + column] = splat(0.0, lanes)
        with loop(first, end) as row:
            padded[row * pitch + column] = masked_load(source + row * sizes.width, mask)
