"""Routines that add one input's column of weights after another, and so pass over the inputs that are zero."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product

from tvm import tirx

from sparsec.formats.few_tokens.base import UNIT
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.widened import load_weights
from sparsec.schedules.cpu.few_tokens.band import Band, band_routine
from sparsec.schedules.cpu.few_tokens.lanes import LINE_BYTES, expand, expand_guided, per_line
from sparsec.schedules.tir import (
    Expr,
    Function,
    Index,
    Pointer,
    Register,
    divide,
    index,
    kernel,
    let,
    loop,
    prefetch,
    smaller,
    splat,
)

_AHEAD = 4  # columns


class DenseColumn:
    """Reads one input's weights down a band."""

    streams = 4

    def __init__(self, band: Band, column: Expr, cpu: Cpu) -> None:
        self._cpu = cpu
        self._values = band.arrays["values"] + let(band.first * band.inputs + column * band.height)

    def read(self, row: Expr) -> list[Expr]:
        lanes = self._cpu.lanes
        return [load_weights(self._values, row + at, lanes, self._cpu) for at in range(0, UNIT, lanes)]

    def prefetch(self, row: Expr) -> None:
        """The processor finds these streams by itself, and measured faster left alone."""


class BitmaskColumn:
    streams = 3  # more would run out of address registers

    def __init__(self, band: Band, column: Expr, cpu: Cpu) -> None:
        self._arrays, self._cpu = band.arrays, cpu
        self._shift = 2 if "table" in band.arrays else 3  # guides double the mask bytes
        self._masks = band.arrays["masks"] + let((band.first * band.inputs + column * band.height) >> self._shift)
        self._next = Register(index(band.arrays["starts"][band.number * band.inputs + column]))

    def read(self, row: Expr) -> list[Expr]:
        """Rows must be read in order."""
        values, masks = self._arrays["values"] + let(self._next.get()), self._masks + (row >> self._shift)
        if "table" in self._arrays:
            vectors, used = expand_guided(self._cpu, masks, values, self._arrays["table"])
        else:
            vectors, used = expand(self._cpu, masks, values)
        self._next.add(used)
        return vectors

    def prefetch(self, row: Expr) -> None:
        """Guesses that half the weights are zero."""
        prefetch(self._arrays["values"] + (self._next.get() + (row >> 1)))
        prefetch(self._masks + (row >> self._shift))


Column = type[DenseColumn] | type[BitmaskColumn]


@kernel("list_columns")
def list_columns(routine: Function, tokens: int, skip: bool) -> None:
    """For each group of tokens, list the inputs at which any is not zero, and copy those as [listed input][token]."""
    x, values, columns = routine.pointer("x"), routine.pointer("values"), routine.pointer("listed", "int32")
    all_tokens, inputs = routine.integer("tokens"), routine.integer("inputs")
    with loop(0, all_tokens, tokens) as first:
        group = let(first * (inputs + 1))
        count = Register(index(0))
        with loop(inputs) as column:
            place = let(count.get())
            columns[group + place + 1] = column.astype("int32")
            bits = tirx.const(0 if skip else 1, "uint32")
            for token in range(tokens):
                value = let(x[(first + token) * inputs + column])
                values[group + place * tokens + token] = value
                bits = bits | tirx.reinterpret("uint32", value)
            count.add(index(tirx.NE(bits << tirx.const(1, "uint32"), tirx.const(0, "uint32"))))  # without the sign
        columns[group] = count.get().astype("int32")


def add_columns(kind: Column, dtypes: Mapping[str, str], cpu: Cpu, tokens: int) -> tirx.PrimFunc:
    """`x` and `columns` come from `list_columns`."""
    with band_routine("add_columns", dtypes, (kind.__name__, cpu, tokens)) as (routine, band):
        count = let(index(band.columns[0]))

        def add(places: list[Expr]) -> None:
            coming = [kind(band, _listed(band, place + 1, count), cpu) for place in places]
            columns = [kind(band, _listed(band, place, count), cpu) for place in places]
            factors = [[let(splat(band.x[p * tokens + t], cpu.lanes)) for t in range(tokens)] for p in places]
            with loop(0, band.height, UNIT) as row:
                places_in_sums = list(product(range(tokens), range(0, UNIT, cpu.lanes)))
                sums = {(token, at): band.sums + (token * band.height + row + at) for token, at in places_in_sums}
                totals = {key: Register(at.load(0, cpu.lanes)) for key, at in sums.items()}
                for column, own, later in zip(columns, factors, coming, strict=True):
                    later.prefetch(row)
                    for number, weight in enumerate(map(let, column.read(row))):
                        for token in range(tokens):
                            totals[token, number * cpu.lanes].add(weight * own[token])
                for key, at in sums.items():
                    at[0] = totals[key].get()

        # Several streams, from distant places, draw a third more from memory than one.
        share = let(divide(count, kind.streams))
        with loop(share) as place:
            add([place + stream * share for stream in range(kind.streams)])
        with loop(share * kind.streams, count) as place:
            add([place])
    return routine.built


def scatter_columns(dtypes: Mapping[str, str], cpu: Cpu, height: int, prefix: str = "") -> tirx.PrimFunc:
    """CSC, a token at a time. `x` and `columns` come from `list_columns(1)`."""
    lanes = min(height, cpu.lanes)
    together = max(1, 4 * lanes // height)
    with (
        band_routine("scatter_columns", dtypes, (cpu, height, prefix)) as (routine, every),
        loop(every.tokens) as token,
    ):
        group = let(token * (every.inputs + 1))
        band = replace(every, x=every.x + group, columns=every.columns + group, sums=every.sums + token * every.height)
        starts, rows, values = (band.arrays[prefix + name] for name in ("starts", "rows", "values"))
        starts += let(band.number * band.inputs)
        count = let(index(band.columns[0]))

        def add(first: Expr, blocks: int, factor: Expr) -> None:
            """A column's rows differ, so all the loads may come before the stores."""
            totals = []
            for block in range(blocks):
                sums = band.sums + let(index(rows[first + block]))
                for at in range(0, height, lanes):
                    weight = load_weights(values, (first + block) * height + at, lanes, cpu)
                    totals.append((sums + at, let(weight * factor + sums.load(at, lanes))))
            for sums, total in totals:
                sums[0] = total

        with loop(count) as place:
            prefetch(starts + _listed(band, place + 4 * _AHEAD, count))
            coming = starts + _listed(band, place + _AHEAD, count)
            _prefetch_span(rows, coming[0], coming[1])
            _prefetch_span(values, index(coming[0]) * height, index(coming[1]) * height)
            column, factor = _listed(band, place, count), let(splat(band.x[place], lanes))
            first, end = let(index(starts[column])), let(index(starts[column + 1]))
            whole = let(first + divide(end - first, together) * together)
            with loop(first, whole, together) as block:
                add(block, together, factor)
            with loop(whole, end) as block:
                add(block, 1, factor)
    return routine.built


def _listed(band: Band, place: Expr, count: Expr) -> Expr:
    return let(index(band.columns[smaller(place + 1, count)]))


def _prefetch_span(array: Pointer, first: Index, end: Index) -> None:
    start = let(index(first))
    with loop(start, smaller(end, start + 32 * LINE_BYTES) + per_line(array) - 1, per_line(array)) as at:
        prefetch(array + at)
