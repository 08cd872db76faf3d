"""Routines for sliced ELL whose lanes are rows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tvm import tirx

from sparsec.formats.few_tokens.gathered import SLICE
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.widened import load_weights
from sparsec.schedules.cpu.few_tokens.band import Band, band_routine
from sparsec.schedules.cpu.few_tokens.lanes import join, per_line
from sparsec.schedules.tir import (
    Expr,
    Function,
    Pointer,
    Register,
    index,
    kernel,
    let,
    loop,
    prefetch,
    remainder,
    scratch,
    smaller,
    splat,
)

_AHEAD = 64 * SLICE
_RUN = 4 * SLICE  # slots that share their prefetches, which compete with the gathering loads


@kernel("interleave")
def interleave(routine: Function, width: int) -> None:
    """Copy [token][input] to [group][input and a zero][`width` tokens]. The last token fills the last group."""
    x, y, _ = routine.pointer("x"), routine.pointer("y"), routine.pointer("listed", "int32")
    tokens, inputs = routine.integer("tokens"), routine.integer("inputs")
    with loop(0, tokens, width) as first:
        group = y + let(first * (inputs + 1))
        sources = [x + let(smaller(first + token, tokens - 1) * inputs) for token in range(width)]
        with loop(inputs) as column:
            group[column * width] = join([source[column] for source in sources]) if width > 1 else x[column]
        group[inputs * width] = splat(0.0, width)


def gather_one(dtypes: Mapping[str, str], cpu: Cpu) -> tirx.PrimFunc:
    """One token, from `interleave(1)`."""
    with band_routine("gather_one", dtypes, cpu) as (routine, band):
        columns, values = band.arrays["columns"], band.arrays["values"]
        with _slices(band) as (lanes, first, end):
            total = Register(splat(0.0, SLICE))
            whole = let(end - remainder(end - first, _RUN))
            for start, stop, run in ((first, whole, _RUN), (whole, end, SLICE)):
                with loop(start, stop, run) as at:
                    for array in (values, columns):
                        for line in range(0, run, per_line(array)):
                            prefetch(array + (at + line + 2 * _AHEAD))
                    for step in range(0, run, SLICE):
                        inputs = join([band.x[column] for column in _columns(columns + at + step, SLICE)])
                        total.add(load_weights(values, at + step, SLICE, cpu) * inputs)
            for lane in range(SLICE):
                row = let(index(lanes[lane]))
                band.sums[row] = band.sums[row] + tirx.Shuffle([total.get()], [lane])
    return routine.built


def gather_many(dtypes: Mapping[str, str], cpu: Cpu, width: int) -> tirx.PrimFunc:
    """Groups of tokens, from `interleave(width)`. Here the lanes are tokens, and the rows have registers."""
    rows = min(SLICE, cpu.registers // 2 // -(-width // cpu.lanes))
    with band_routine("gather_many", dtypes, (cpu, width)) as (routine, band):
        columns, values = band.arrays["columns"], band.arrays["values"]
        spilled = scratch(rows * width)
        with loop(0, band.tokens, width) as token, _slices(band) as (lanes, first, end), loop(0, SLICE, rows) as lane:
            x = band.x + let(token * (band.inputs + 1))
            totals = [Register(splat(0.0, width)) for _ in range(rows)]
            with loop(first + lane, end, SLICE) as at:
                prefetch(values + (at + _AHEAD))
                for row, column in enumerate(_columns(columns + at, rows)):
                    weight = splat(load_weights(values, at + row, 1, cpu), width)
                    totals[row].add(weight * x.load(column * width, width))
            for row, total in enumerate(totals):
                spilled[row * width] = total.get()
            targets = [let(index(lanes[lane + row])) for row in range(rows)]
            with loop(smaller(width, band.tokens - token)) as within:
                sums = band.sums + let((token + within) * band.height)
                for row, target in enumerate(targets):
                    sums[target] = sums[target] + spilled[row * width + within]
    return routine.built


@contextmanager
def _slices(band: Band) -> Iterator[tuple[Pointer, Expr, Expr]]:
    """Each slice's rows, and the span of its slots."""
    slices, steps = band.arrays["slices"], band.arrays["steps"]
    with loop(let(index(slices[band.number])), let(index(slices[band.number + 1]))) as number:
        first, end = (let(index(steps[number + side]) * SLICE) for side in range(2))
        yield band.arrays["lanes"] + number * SLICE, first, end


def _columns(columns: Pointer, count: int) -> list[Expr]:
    """Loads are what limits these loops, so 16-bit columns come two to a load."""
    if str(columns.buffer.dtype) != "uint16":
        return [index(columns[at]) for at in range(count)]
    pairs = [let(tirx.reinterpret("uint32", columns.load(at, 2))) for at in range(0, count, 2)]
    low, shift = tirx.const(0xFFFF, "uint32"), tirx.const(16, "uint32")
    return [index(half) for pair in pairs for half in (pair & low, pair >> shift)]
