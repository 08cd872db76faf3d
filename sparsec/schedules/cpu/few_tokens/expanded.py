"""Many tokens on a dense or bitmask band, such as the prompt before generation: load sparse, compute dense."""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Protocol

from tvm import tirx

from sparsec.formats.few_tokens.base import UNIT
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.few_tokens.band import Band, band_routine
from sparsec.schedules.tir import Expr, Pointer, Register, divide, let, loop, remainder, scratch, smaller, splat, when

_DEPTH = 128  # inputs that are expanded at a time
_TOKENS = 6


class Column(Protocol):
    def read(self, row: Expr) -> list[Expr]:
        """One input's weights for the next unit of a band's rows."""


Reader = Callable[[Band, Expr, Cpu], Column]


def multiply_expanded(kind: Reader, key: object, dtypes: Mapping[str, str], cpu: Cpu, tallest: int) -> tirx.PrimFunc:
    """`x` is [token][input]. The key tells readers apart."""
    width = min(cpu.lanes * (4 if cpu.registers >= 32 else 2), 32)
    stride = (_DEPTH + 1) * width  # a power of two would send every slice to the same cache set
    with band_routine("multiply_expanded", dtypes, (key, cpu, tallest)) as (routine, band):
        tile = scratch(tallest // width * stride)  # [slice of `width` rows][input][row]
        with loop(0, band.inputs, _DEPTH) as start:
            depth = let(smaller(_DEPTH, band.inputs - start))
            with loop(depth) as k:
                column = kind(band, start + k, cpu)
                with loop(0, band.height, UNIT) as row:
                    for number, vector in enumerate(column.read(row)):
                        at = row + number * cpu.lanes
                        tile[divide(at, width) * stride + k * width + remainder(at, width)] = vector

            def multiply(token: Expr, tokens: int, start: Expr = start, depth: Expr = depth) -> None:
                with loop(divide(band.height, width)) as part:
                    sums = band.sums + (token * band.height + part * width)
                    x = band.x + (token * band.inputs + start)
                    _multiply_tile(band, x, tile + part * stride, sums, depth, (tokens, width), cpu.lanes)

            whole = let(divide(band.tokens, _TOKENS) * _TOKENS)
            with loop(0, whole, _TOKENS) as token:
                multiply(token, _TOKENS)
            for rest in range(1, _TOKENS):
                with when(tirx.EQ(band.tokens - whole, tirx.const(rest, "int64"))):
                    multiply(whole, rest)
    return routine.built


def _multiply_tile(
    band: Band, x: Pointer, weights: Pointer, sums: Pointer, depth: Expr, shape: tuple[int, int], lanes: int
) -> None:
    tokens, width = shape
    rows = range(0, width, lanes)
    totals = {(t, row): Register(sums.load(t * band.height + row, lanes)) for t, row in product(range(tokens), rows)}
    with loop(depth) as k:
        loaded = {row: let(weights.load(k * width + row, lanes)) for row in rows}
        for token in range(tokens):
            factor = let(splat(x[token * band.inputs + k], lanes))
            for row in rows:
                totals[token, row].add(loaded[row] * factor)
    for (token, row), total in totals.items():
        sums[token * band.height + row] = total.get()
