"""Attention for the one query of text generation, or a few. The vector lanes are a head's features."""

import operator
from collections.abc import Callable
from functools import cache, reduce

from tvm import tirx

from sparsec.hardware import Cpu
from sparsec.ops.attention import Attention
from sparsec.schedules.cpu.attention.chunk import chunk_width, inverse_of, weight_of
from sparsec.schedules.cpu.attention.operands import Strided, is_read_in_place
from sparsec.schedules.tir import Expr, Pointer, Register, function, invoke, let, loop, scratch, splat

MOST_QUERIES = 3
_MOST_SUMS = 8


def takes_few(spec: Attention, cpu: Cpu) -> bool:
    return not spec.grids and all(
        is_read_in_place(heads) and heads.size % cpu.lanes == 0 for heads in (spec.key, spec.value)
    )


def attend_few(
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
    """Takes what `attend_chunk` takes."""
    routine = _query_routine(spec.key.size, spec.value.size, spec.scale, bool(mask), spec.zero_nan, cpu)
    with loop(count) as lane:
        rows = (key.data, key.token_stride, value.data, value.token_stride)
        invoke(routine, query + lane, *rows, (mask or query) + lane, keys, scores, result + lane)


@cache
def _query_routine(depth: int, size: int, scale: float, masked: bool, zero_nan: bool, cpu: Cpu) -> tirx.PrimFunc:
    chunk, lanes = chunk_width(cpu), cpu.lanes
    with function("attention_query", (depth, size, scale, masked, zero_nan, cpu)) as f:
        query = f.pointer("query")
        key, key_stride = f.pointer("key"), f.integer("key_stride")
        value, value_stride = f.pointer("value"), f.integer("value_stride")
        mask, keys, scores, result = f.pointer("mask"), f.integer("keys"), f.pointer("scores"), f.pointer("result")
        row = scratch(max(depth, size))
        with loop(depth) as feature:
            row[feature] = query[feature * chunk] * splat(scale, 1)
        with loop(keys) as token:
            terms = [row.load(at, lanes) * key.load(token * key_stride + at, lanes) for at in range(0, depth, lanes)]
            score = _across(reduce(operator.add, terms), operator.add, lanes)
            scores[token] = score + mask[token * chunk] if masked else score

        scores[keys] = splat(float("-inf"), lanes)
        largest, total = Register(splat(float("-inf"), lanes)), Register(splat(0.0, lanes))
        with loop(0, keys, lanes) as token:
            largest.set(tirx.max(scores.load(token, lanes), largest.get()))
        top = let(splat(_across(largest.get(), tirx.max, lanes), lanes))
        with loop(0, keys, lanes) as token:
            weight = weight_of(scores.load(token, lanes), top, lanes)
            scores[token] = weight
            total.add(weight)
        factor = inverse_of(_across(total.get(), operator.add, lanes), 1)

        for first in range(0, size, _MOST_SUMS * lanes):
            places = range(first, min(first + _MOST_SUMS * lanes, size), lanes)
            sums = [Register(splat(0.0, lanes)) for _ in places]
            with loop(keys) as token:
                weight = let(splat(scores[token], lanes))
                for at, part in zip(places, sums, strict=True):
                    part.add(weight * value.load(token * value_stride + at, lanes))
            for at, part in zip(places, sums, strict=True):
                row[at] = part.get()
        with loop(size) as feature:
            answer = row[feature] * factor
            result[feature * chunk] = tirx.Select(tirx.isnan(factor), splat(0.0, 1), answer) if zero_nan else answer
    return f.built


def _across(vector: Expr, combine: Callable[[Expr, Expr], Expr], lanes: int) -> Expr:
    """Combine a vector's lanes into one value."""
    while lanes > 1:
        vector, lanes = let(vector), lanes // 2
        vector = combine(*(tirx.Shuffle([vector], list(range(start, start + lanes))) for start in (0, lanes)))
    return let(vector)
