"""A 3x3 integer convolution by Winograd's method. Vector lanes are blocks of outputs.

It takes the image a strip at a time. First each row of terms is multiplied and transformed across, which leaves rows
of pixels. Then each filter's rows are transformed down, and go through the epilogue.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from tvm import tirx

from sparsec.formats.convolution.integer_winograd import IntegerWinograd
from sparsec.formats.words import Word
from sparsec.hardware import Cpu
from sparsec.ir import Size
from sparsec.schedules.cpu.encodings.encoding import Encoding
from sparsec.schedules.cpu.integer.convolution import Finish, declare_planes, finish_routine, parts_for
from sparsec.schedules.cpu.integer.dot import as_type, dot_for, half_pairs, shuffle
from sparsec.schedules.cpu.integer.planes import pitch_of
from sparsec.schedules.cpu.integer.unfold import Copies
from sparsec.schedules.cpu.panels import PANEL, granule, panel_widths, width_of
from sparsec.schedules.cpu.products import dense, product
from sparsec.schedules.tir import (
    Expr,
    Function,
    ceil_div,
    divide,
    function,
    invoke,
    kernel,
    lanes_of,
    let,
    loop,
    parallel,
    remainder,
    scratch,
    smaller,
    splat,
    view,
    when,
)

BAND = 16  # filters whose sums for a row of terms stay in L1

_STRIP = PANEL  # rows of pixels, so that a strip starts on a whole vector of its plane


@dataclass(frozen=True)
class Terms(Encoding):
    """Transformed levels, two to a lane."""

    bits = 16
    name = "int16"
    word = Word(2, "int16")
    result = "uint32"  # which may wrap
    overwrites = True
    spare = 2
    chains = 4
    instruction = "short_multiply"

    def multiply_add(self, sums: Expr | None, inputs: Expr, weights: Expr, cpu: Cpu) -> Expr:
        return sums + as_type(half_pairs(inputs, weights), "uint32")


def strip_widths(height: Size, width: Size, side: int, cpu: Cpu) -> tuple[int, ...]:
    """Of the panels of blocks that an output of this size has."""
    if not isinstance(height, int) or not isinstance(width, int):
        return tuple(range(PANEL, 0, -granule(cpu)))
    strips = (ceil_div(rows, side) * ceil_div(width, side) for rows in (min(height, _STRIP), height % _STRIP or _STRIP))
    return tuple(sorted({own for blocks in strips for own in panel_widths(blocks, cpu)}, reverse=True))


@kernel("dense_int8_winograd")
def winograd_kernel(f: Function, format: IntegerWinograd, finish: Finish, cpu: Cpu, widths: tuple[int, ...]) -> None:
    """(*the sizes below, x, grid, terms, row sums, constants, *(operand, its grid), the result's grid, y).

    x is unfolded for the window of a block, with copies of `pitch` bytes. The terms are packed for each band.
    """
    side, span, copies = format.side, format.span, Copies(format.blocks)
    multiply = product(dense.multiply_words, format.term, Terms(), ("uint16", "int16"), cpu, widths)
    names = ("batch", "channels", "pitch", "outputs", "height", "width")
    batch, channels, pitch, outputs, height, width = map(f.integer, names)
    x, grid, terms = f.pointer("x", "uint8"), f.pointer("grid"), f.pointer("terms", "int16")
    row_sums, constants = f.pointer("row_sums", "int32"), f.pointer("constants")
    planes = declare_planes(f, finish)

    across, out_pitch = let(ceil_div(width, side)), let(pitch_of(height * width))
    inputs, bands = let(ceil_div(channels, 2) * 2), let(ceil_div(outputs, BAND))
    line = let((ceil_div(smaller(height, _STRIP), side) * across + granule(cpu)) * side)
    halfway = scratch(outputs * span * line + cpu.lanes, "uint32")  # [filter][row of terms][row of blocks][pixel]
    with loop(batch) as image, loop(0, height, _STRIP) as top:
        rows = let(smaller(height - top, _STRIP))
        blocks = let(ceil_div(rows, side) * across)
        tasks = let(ceil_div(blocks, PANEL) * span)
        parts = parts_for(tasks, bands)
        with parallel(tasks * parts) as task:
            part, place = let(remainder(task, parts)), let(divide(task, parts))
            panel, term_row = let(divide(place, span)), let(remainder(place, span))
            held, size = width_of(panel, blocks, cpu), let(inputs * Terms().stride)
            panels, sums = scratch(span * size, "int32"), scratch(span * BAND * PANEL, "uint32")
            source = x + (image * channels * copies.count * pitch + divide(top, side) * across + panel * PANEL)
            invoke(_pixel_routine(format, cpu), term_row, channels, pitch, across, held, source, panels)
            with loop(divide(part * bands, parts), divide((part + 1) * bands, parts)) as band:
                count = let(smaller(outputs - band * BAND, BAND))
                with loop(span) as term:
                    own = terms + (band * BAND * span**2 + (term_row * span + term) * count) * inputs
                    operands = panels + term * size, sums + term * BAND * PANEL, count, inputs, held, held
                    invoke(multiply, *operands, row_sums, grid, own, own)
                target = halfway + ((band * BAND * span + term_row) * line + panel * PANEL * side)
                invoke(_across_routine(format, cpu), count, held, span * line, sums, target)
        with parallel(outputs) as output:
            sums, at = scratch((rows + side) * width + PANEL, "int32"), (image * outputs + output) * out_pitch
            invoke(_down_routine(format, cpu), rows, width, line, halfway + output * span * line, sums)
            placed = [pointer for plane, own in planes for pointer in (plane + (at + top * width), own)]
            sizes = (1, rows * width, outputs, out_pitch)
            ending = finish_routine(finish, dot_for(cpu))
            invoke(ending, *sizes, sums, grid, row_sums + output, constants + output, *placed)


@cache
def _pixel_routine(format: IntegerWinograd, cpu: Cpu) -> tirx.PrimFunc:
    """Fill a panel for each term of a row. An odd last channel is paired with itself, and its weights with zeros."""
    copies, lanes, pixels = Copies(format.blocks), 2 * cpu.lanes, format.transforms.pixels
    with function("winograd_pixels", (format.side, cpu)) as f:
        term_row, channels, pitch, across, held = f.integers("term_row", "channels", "pitch", "across", "held")
        x, panels = f.pointer("x", "uint8"), f.pointer("panels", "int32")
        size = let(ceil_div(channels, 2) * PANEL)

        def columns_of(channel: Expr, block: Expr, down: Sequence[int]) -> list[Expr]:
            own = view(x + (channel * copies.count * pitch + block))
            taps = [own.load(copy * pitch + row * across, lanes).astype(f"int16x{lanes}") for copy, row in copies.taps]
            return [let(_combined(down, taps[column :: format.span])) for column in range(format.span)]

        for number, down in enumerate(pixels):
            with when(term_row == number), loop(0, channels, 2) as channel, loop(0, held, lanes) as block:
                pair = [columns_of(own, block, down) for own in (channel, smaller(channel + 1, channels - 1))]
                for term, factors in enumerate(pixels):
                    words = _zipped([let(_combined(factors, columns)) for columns in pair])
                    panels[term * size + channel * Terms().stride + block] = as_type(words, "int32")
    return f.built


@cache
def _across_routine(format: IntegerWinograd, cpu: Cpu) -> tirx.PrimFunc:
    lanes = cpu.lanes
    with function("winograd_across", (format.side, cpu)) as f:
        rows, held, pitch = f.integers("rows", "held", "pitch")
        sums, halfway = f.pointer("sums", "uint32"), f.pointer("halfway", "uint32")
        with loop(rows) as row, loop(0, held, lanes) as block:
            terms = [let(sums.load((term * BAND + row) * PANEL + block, lanes)) for term in range(format.span)]
            pixels = [let(_combined(factors, terms)) for factors in format.transforms.results]
            halfway[row * pitch + block * format.side] = _zipped(pixels)
    return f.built


@cache
def _down_routine(format: IntegerWinograd, cpu: Cpu) -> tirx.PrimFunc:
    """Rows are written from right to left, so that what runs over into the next one is then overwritten."""
    side, lanes, lost = format.side, cpu.lanes, format.lost_bits
    inverse = pow(format.transforms.factor**2 >> lost, -1, 2**32)
    with function("winograd_down", (side, cpu)) as f:
        rows, width, line = f.integers("rows", "width", "line")
        halfway, sums = f.pointer("halfway", "uint32"), f.pointer("sums", "int32")
        vectors, padded = let(ceil_div(width, lanes)), let(ceil_div(width, side) * side)
        with loop(ceil_div(rows, side)) as row, loop(vectors) as vector:
            pixel = let((vectors - 1 - vector) * lanes)
            terms = [let(halfway.load(term * line + row * padded + pixel, lanes)) for term in range(format.span)]
            for below, factors in enumerate(format.transforms.results):
                multiple = as_type(_combined([inverse], [_combined(factors, terms)]), "int32")
                sums[(row * side + below) * width + pixel] = multiple >> splat(lost, lanes, "int32")
    return f.built


def _combined(factors: Sequence[int], vectors: Sequence[Expr]) -> Expr:
    """Their weighted sum."""
    dtype, lanes = str(vectors[0].ty).partition("x")[0], lanes_of(vectors[0])
    total = splat(0, lanes, dtype)
    for factor, vector in zip(factors, vectors, strict=True):
        if factor:
            part = vector * splat(abs(factor), lanes, dtype)
            total = total + part if factor > 0 else total - part
    return total


def _zipped(vectors: Sequence[Expr]) -> Expr:
    """The first lane of each, then the second of each, and so on."""
    lanes = lanes_of(vectors[0])
    return shuffle(vectors, [number * lanes + lane for lane in range(lanes) for number in range(len(vectors))])
