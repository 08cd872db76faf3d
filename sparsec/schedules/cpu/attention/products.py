"""Attention's two products, for one chunk of queries. Keys and values are broadcast from wherever they lie."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tvm import tirx

from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.bfloat16 import Bfloat16
from sparsec.schedules.cpu.integer.dot import as_type
from sparsec.schedules.cpu.panels import for_width
from sparsec.schedules.tir import (
    Expr,
    Function,
    Index,
    Pointer,
    Register,
    ceil_div,
    kernel,
    let,
    loop,
    remainder,
    splat,
    view,
    when,
)

Strides: TypeAlias = tuple[int | None, int | None]  # of tokens and of features, where they are known when compiling
Sums: TypeAlias = Sequence[Sequence[Register]]
MultiplyAdd: TypeAlias = Callable[[Expr, Expr, Expr], Expr]

_MOST_ROWS = 8  # each may need a register for its address


def chunk_width(cpu: Cpu) -> int:
    """With 16 registers, three vectors take a short sentence at once. They leave none spare, so they need FMA."""
    return (4 if cpu.registers > 16 else 3 if cpu.lanes >= 8 else 2) * cpu.lanes


def chunk_widths(cpu: Cpu) -> range:
    return range(chunk_width(cpu), 0, -cpu.lanes)


@kernel("attention_scores")
def scores_routine(f: Function, size: int, scale: float, strides: Strides, paired: bool, cpu: Cpu) -> None:
    """scores[key][width] = scale * keys x query[feature][chunk] + mask[key][chunk], and `largest` rises to them."""
    chunk, lanes = chunk_width(cpu), cpu.lanes
    key, (token_stride, feature_stride) = f.pointer("key"), _strides(f, strides)
    query, mask, masked = f.pointer("query"), f.pointer("mask"), f.integer("masked")
    scores, largest, keys, width = f.pointer("scores"), f.pointer("largest"), f.integer("keys"), f.integer("width")
    add, steps = _multiply_add(paired, cpu), size // (1 + paired)

    def tile(first: Expr, height: int, width: int) -> None:
        places = range(0, width, lanes)
        sums = [[Register(splat(0.0, lanes)) for _ in places] for _ in range(height)]
        _accumulate(sums, key + first * token_stride, token_stride, feature_stride, query, chunk, steps, lanes, add)
        for column, at in enumerate(places):
            totals, top = [row[column] for row in sums], Register(largest.load(at, lanes))
            for total in totals:
                total.set(total.get() * splat(scale, lanes))
            with when(masked > 0):
                for row, total in enumerate(totals):
                    total.add(mask.load((first + row) * chunk + at, lanes))
            for row, total in enumerate(totals):
                scores[(first + row) * width + at] = total.get()
                top.set(tirx.max(total.get(), top.get()))
            largest[at] = top.get()

    for_width(width, chunk_widths(cpu), lambda width: _tiles(keys, width, cpu, tile))


@kernel("attention_values")
def values_routine(f: Function, size: int, strides: Strides, paired: bool, cpu: Cpu) -> None:
    """result[feature][chunk] = factors * (values x weights[key][width], plus itself if it has been started)"""
    chunk, lanes = chunk_width(cpu), cpu.lanes
    value, (token_stride, feature_stride) = f.pointer("value"), _strides(f, strides)
    weights, factors, result = f.pointer("weights"), f.pointer("factors"), f.pointer("result")
    started, keys, width = f.integer("started"), f.integer("keys"), f.integer("width")
    add, steps, stride = _multiply_add(paired, cpu), ceil_div(keys, 1 + paired), token_stride * (1 + paired)

    def tile(first: Expr, height: int, width: int) -> None:
        places = range(0, width, lanes)
        sums = [[Register(splat(0.0, lanes)) for _ in places] for _ in range(height)]
        pairs = [((first + row) * chunk, at, sums[row][at // lanes]) for row in range(height) for at in places]
        with when(started > 0):
            for row, at, total in pairs:
                total.set(result.load(row + at, lanes))
        _accumulate(sums, value + first * feature_stride, feature_stride, stride, weights, width, steps, lanes, add)
        for row, at, total in pairs:
            result[row + at] = total.get() * factors.load(at, lanes)

    for_width(width, chunk_widths(cpu), lambda width: _tiles(size, width, cpu, tile))


def _multiply_add(paired: bool, cpu: Cpu) -> MultiplyAdd:
    if not paired:
        return lambda total, scalar, vector: total + scalar * vector
    pairs = Bfloat16()
    pairs.declare(cpu)
    return lambda total, scalar, vector: pairs.multiply_add(
        total, as_type(vector, "int32"), as_type(scalar, "int32"), cpu
    )


def _strides(f: Function, known: Strides) -> list[Index]:
    given = f.integer("token_stride"), f.integer("feature_stride")
    return [argument if stride is None else stride for argument, stride in zip(given, known, strict=True)]


def _tiles(rows: Index, width: int, cpu: Cpu, tile: Callable[[Expr, int, int], None]) -> None:
    """Cover the rows with the highest register tiles that fit."""
    vectors = width // cpu.lanes
    highest = min((cpu.registers - 1) // vectors - 1, _MOST_ROWS)
    done: Index = 0
    for height in sorted({highest, min(highest, 4), 2, 1}, reverse=True):
        end = let(rows - remainder(rows - done, height))
        if not (isinstance(end, int) and end == done):
            with loop(done, end, height) as first:
                tile(first, height, width)
        done = end


def _accumulate(
    sums: Sums,
    scalars: Pointer,
    row_stride: Index,
    step_stride: Index,
    vectors: Pointer,
    pitch: int,
    steps: Index,
    lanes: int,
    add: MultiplyAdd,
) -> None:
    """sums[row][lane] += scalars[row][step] * vectors[step][lane]"""
    sources = [view(scalars + row * row_stride) for row in range(len(sums))]
    with loop(steps) as step:
        inputs = [let(vectors.load(step * pitch + column * lanes, lanes)) for column in range(len(sums[0]))]
        for source, totals in zip(sources, sums, strict=True):
            scalar = let(splat(source[step * step_stride], lanes))
            for total, vector in zip(totals, inputs, strict=True):
                total.set(add(total.get(), scalar, vector))
