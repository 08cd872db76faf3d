"""Attention for one chunk of queries, which are the vector lanes."""

from functools import cache, partial

from tvm import tirx

from sparsec.epilogues.functions import LOG2_E, exp2_of_negative
from sparsec.hardware import Cpu
from sparsec.ops.attention import Attention
from sparsec.schedules.cpu.attention.operands import Strided
from sparsec.schedules.cpu.attention.roundings import rounded_softmax
from sparsec.schedules.cpu.panels import for_width
from sparsec.schedules.cpu.products.tile import most_vectors
from sparsec.schedules.tir import (
    Expr,
    Pointer,
    Register,
    ceil_div,
    function,
    invoke,
    let,
    loop,
    remainder,
    scratch,
    splat,
    view,
    when,
)

_HEIGHT = 6  # rows of a register tile


def chunk_width(cpu: Cpu) -> int:
    return most_vectors(cpu, _HEIGHT, _HEIGHT) * cpu.lanes


def attend_chunk(
    spec: Attention,
    cpu: Cpu,
    query: Pointer,
    key: Strided,
    value: Strided,
    mask: Pointer | None,
    keys: Expr,
    count: Expr,
    scores: Pointer,
    result: Pointer,
) -> None:
    """The query and the result are [feature][chunk], and the mask and the scores are [key][chunk]."""
    chunk, width = chunk_width(cpu), let(ceil_div(count, cpu.lanes) * cpu.lanes)
    factors, multiply = scratch(chunk), _product_routine(cpu)
    factors[0] = splat(spec.scale, chunk)
    invoke(multiply, key.data, key.token_stride, key.feature_stride, query, factors, scores, keys, spec.key.size, width)
    softmax = partial(_softmax_routine, cpu=cpu)
    inverses = rounded_softmax(spec.grids, softmax, scores, mask, factors, keys, width, (chunk, cpu.lanes))
    strides = (value.feature_stride, value.token_stride)
    invoke(multiply, value.data, *strides, scores, inverses, result, spec.value.size, keys, width)
    if spec.zero_nan:
        with loop(count) as lane, when(tirx.isnan(factors[lane])), loop(spec.value.size) as feature:
            result[feature * chunk + lane] = splat(0.0, 1)


def weight_of(score: Expr, largest: Expr, lanes: int) -> Expr:
    """The largest is subtracted first, as a mask of the lowest float would overflow when it is scaled."""
    return let(exp2_of_negative((score - largest) * splat(LOG2_E, lanes)))


def inverse_of(total: Expr, lanes: int) -> Expr:
    """The weights add up to 1 or more, unless there is no key."""
    one = splat(1.0, lanes)
    return let(one / tirx.Select(total < one, one, total))


def _widths(cpu: Cpu) -> range:
    return range(chunk_width(cpu), 0, -cpu.lanes)


@cache
def _product_routine(cpu: Cpu) -> tirx.PrimFunc:
    """result[row][lane] = factors[lane] * the sum over steps of scalars[row][step] * vectors[step][lane]"""
    chunk, lanes = chunk_width(cpu), cpu.lanes
    with function("attention_product", cpu) as f:
        scalars, row_stride, step_stride = f.pointer("scalars"), f.integer("row_stride"), f.integer("step_stride")
        vectors, factors, result = f.pointer("vectors"), f.pointer("factors"), f.pointer("result")
        rows, steps, width = f.integer("rows"), f.integer("steps"), f.integer("width")

        def tile(first: Expr, height: int, places: range) -> None:
            sums = [[Register(splat(0.0, lanes)) for _ in places] for _ in range(height)]
            sources = [view(scalars + (first + row) * row_stride) for row in range(height)]
            with loop(steps) as step:
                inputs = [let(vectors.load(step * chunk + at, lanes)) for at in places]
                for source, totals in zip(sources, sums, strict=True):
                    scalar = let(splat(source[step * step_stride], lanes))
                    for total, vector in zip(totals, inputs, strict=True):
                        total.add(scalar * vector)
            for row, totals in enumerate(sums):
                for at, total in zip(places, totals, strict=True):
                    result[(first + row) * chunk + at] = total.get() * factors.load(at, lanes)

        def multiply(width: int) -> None:
            done: Expr | int = 0
            for height in (_HEIGHT, 4, 2, 1):
                end = let(rows - remainder(rows - done, height))
                with loop(done, end, height) as first:
                    tile(first, height, range(0, width, lanes))
                done = end

        for_width(width, _widths(cpu), multiply)
    return f.built


@cache
def _softmax_routine(masked: bool, cpu: Cpu) -> tirx.PrimFunc:
    """Leaves the exponentials in the scores, and the inverse of their sum in the factors."""
    chunk, lanes = chunk_width(cpu), cpu.lanes
    with function("attention_softmax", (masked, cpu)) as f:
        scores, mask, factors = f.pointer("scores"), f.pointer("mask"), f.pointer("factors")
        keys, width = f.integer("keys"), f.integer("width")

        def score(at: Expr) -> Expr:
            return scores.load(at, lanes) + mask.load(at, lanes) if masked else scores.load(at, lanes)

        def softmax(width: int) -> None:
            places = range(0, width, lanes)
            largest = [Register(splat(float("-inf"), lanes)) for _ in places]
            totals = [Register(splat(0.0, lanes)) for _ in places]
            with loop(keys) as key:
                for at, top in zip(places, largest, strict=True):
                    top.set(tirx.max(let(score(key * chunk + at)), top.get()))
            with loop(keys) as key:
                for at, top, total in zip(places, largest, totals, strict=True):
                    weight = weight_of(score(key * chunk + at), top.get(), lanes)
                    scores[key * chunk + at] = weight
                    total.add(weight)
            for at, total in zip(places, totals, strict=True):
                factors[at] = inverse_of(total.get(), lanes)

        for_width(width, _widths(cpu), softmax)
    return f.built
