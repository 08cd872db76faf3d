"""An integer convolution with its epilogue, on planes. For each 64 pixels it gathers a panel, and multiplies that."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from tvm import tirx

from sparsec.epilogues.sequence import Steps
from sparsec.formats.words import WORD
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.encoded import Encoded
from sparsec.schedules.cpu.encodings.levels import RowSums
from sparsec.schedules.cpu.integer.dot import Dot, as_type, dot_for, interleave, shuffle
from sparsec.schedules.cpu.integer.planes import pitch_of, read_plane
from sparsec.schedules.cpu.integer.quantiser import Quantiser
from sparsec.schedules.cpu.panels import PANEL, width_of
from sparsec.schedules.cpu.products import Multiply, product
from sparsec.schedules.tir import (
    Expr,
    Function,
    Pointer,
    ceil_div,
    divide,
    function,
    index,
    invoke,
    kernel,
    let,
    loop,
    parallel,
    remainder,
    scratch,
    smaller,
    splat,
    thread_count,
    view,
)

CELLS_PER_INPUT = PANEL // WORD
_TASKS_TO_BALANCE = 4  # for each thread


@dataclass(frozen=True)
class Finish:
    """From sums to planes. A result of levels is rounded to its grid after the steps."""

    steps: Steps
    operands: tuple[str, ...]  # the type of each one's planes
    result: str


def declare_planes(f: Function, finish: Finish) -> list[tuple[Pointer, Pointer]]:
    """Each operand and then the result, with its grid. The result is a kernel's last argument."""
    operands = [(f.pointer(f"operand{n}", kind), f.pointer(f"grid{n}")) for n, kind in enumerate(finish.operands)]
    grid = f.pointer("result_grid")
    return [*operands, (f.pointer("y", finish.result), grid)]


def parts_for(panels: Expr, bands: Expr) -> Expr:
    """Each part of a panel's bands fills the panel again, so there are several only where threads need them."""
    threads = thread_count()
    wanted = tirx.Select(threads > 1, ceil_div(_TASKS_TO_BALANCE * threads, panels), index(1))
    return let(smaller(smaller(wanted, threads), bands))


@cache
def convolution_kernel(
    multiply: Multiply, format: Encoded, dtypes: tuple[str, ...], finish: Finish, cpu: Cpu, widths: tuple[int, ...]
) -> tirx.PrimFunc:
    """(*the sizes below, x, grid, sources, table, packed, constants, *(operand, its grid), the result's grid, y).

    x has `planes` runs of `pitch` bytes for each image. A line of the panel starts in the run, and at the row of
    `width` pixels, that `sources` names. Their number is a multiple of four.
    """
    dot, arrays = dot_for(cpu), len(dtypes)
    routine = product(multiply, format.format, format.encoding, dtypes[1:], cpu, widths)
    with function(f"{format.name}_convolution", (format, dtypes, finish, cpu, widths)) as f:
        names = ("batch", "planes", "pitch", "width", "pixels", "lines", "outputs", "bands", "tallest")
        batch, planes, pitch, width, pixels, lines, outputs, bands, tallest = map(f.integer, names)
        x, grid, sources = f.pointer("x", "uint8"), f.pointer("grid"), f.pointer("sources", "int32")
        table, packed, constants = f.pointer("table", "int64"), f.pointer("packed", "uint8"), f.pointer("constants")
        planes_of = declare_planes(f, finish)

        offsets = scratch(lines, "int64")
        with loop(lines) as line:
            offsets[line] = index(sources[2 * line]) * pitch + index(sources[2 * line + 1]) * width
        panels, out_pitch = let(ceil_div(pixels, PANEL)), let(pitch_of(pixels))
        parts = parts_for(batch * panels, bands)
        with parallel(batch * panels * parts) as task:
            part, place = let(remainder(task, parts)), let(divide(task, parts))
            image, first = let(divide(place, panels)), let(remainder(place, panels) * PANEL)
            held = width_of(remainder(place, panels), pixels, cpu)
            panel, sums = scratch(lines * CELLS_PER_INPUT, "int32"), scratch(tallest * PANEL, "int32")
            invoke(_gather_routine(format.gathered, dot), x + (image * planes * pitch + first), offsets, lines, panel)
            with loop(divide(part * bands, parts), divide((part + 1) * bands, parts)) as band:
                entry = table + band * (2 + arrays)
                row, rows = let(entry[0]), let(entry[1])
                weights = [packed + entry[2 + number] for number in range(arrays)]
                invoke(routine, panel, sums, rows, lines, held, held, weights[0], grid, *weights[1:])
                at = let((image * outputs + row) * out_pitch + first)
                placed = [pointer for plane, own in planes_of for pointer in (plane + at, own)]
                sizes = (rows, held, outputs, out_pitch)
                invoke(finish_routine(finish, dot), *sizes, sums, grid, weights[0], constants + row, *placed)
    return f.built


@kernel("gather_panel")
def _gather_routine(f: Function, gathered: bool, dot: Dot) -> None:
    """Fill a panel in the form that the products read."""
    lanes = dot.lanes
    order = [cell % 4 * (lanes // 4) + cell // 4 for cell in range(lanes)]  # which `interleave` undoes
    x, offsets = f.pointer("x", "uint8"), f.pointer("offsets", "int64")
    lines, panel = f.integer("lines"), f.pointer("panel", "int32")

    def read(line: Pointer, pixel: int) -> Expr:
        cells = shuffle([as_type(line.load(pixel, WORD * lanes), "int32")], order)
        return let(cells ^ splat(-0x7F7F7F80, lanes, "int32") if dot.signed else cells)

    with loop(0, lines, WORD) as line:
        sources, target = [view(x + offsets[line + place]) for place in range(WORD)], panel + line * CELLS_PER_INPUT
        for pixel in range(0, PANEL, WORD * lanes):
            vectors = [read(source, pixel) for source in sources]
            for number, vector in enumerate(vectors if gathered else interleave(vectors)):
                target[number * CELLS_PER_INPUT + pixel // WORD if gathered else pixel + number * lanes] = vector


@kernel("finish_planes")
def finish_routine(f: Function, finish: Finish, dot: Dot) -> None:
    lanes = dot.lanes
    rows, held, features, pitch = f.integers("rows", "held", "features", "pitch")
    sums, grid, row_sums = f.pointer("sums", "int32"), f.pointer("grid"), f.pointer("row_sums", "int32")
    constants = f.pointer("constants")
    kinds = enumerate((*finish.operands, finish.result))
    pairs = [(f.pointer(f"planes{number}", kind), f.pointer(f"grid{number}")) for number, kind in kinds]
    *operands, (y, scale, zero_point) = ((planes, let(own[0]), let(own[1])) for planes, own in pairs)
    source, quantiser = Quantiser(let(grid[0]), let(grid[1]), dot), Quantiser(scale, zero_point, dot, exact=False)
    zero = let(source.stored_zero)
    with loop(rows) as row:
        own = RowSums(finish.steps, source.scale, zero * row_sums[row], constants + row, features)
        with loop(0, held, WORD * lanes) as pixel:
            at = let(row * pitch + pixel)
            vectors = [
                own.finished(sums.load(row * PANEL + pixel + v, lanes), _read(operands, at + v, lanes))
                for v in range(0, WORD * lanes, lanes)
            ]
            if finish.result == "uint8":
                y[at] = quantiser.levels(vectors)
            else:
                for number, vector in enumerate(vectors):
                    y[at + number * lanes] = vector


def _read(operands: Sequence[tuple[Pointer, Expr, Expr]], at: Expr, lanes: int) -> list[Expr]:
    return [read_plane(planes, at, lanes, scale, zero_point) for planes, scale, zero_point in operands]
