"""Attention for the one query of text generation, or a few. The vector lanes are a head's features.

It is bound by reading the keys and values. So the heads that share them are computed together, and a task is a block
of keys, whose partial results are merged at the end.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np
from tvm import tirx

from sparsec.hardware import Cpu
from sparsec.ops.attention import Attention, Heads
from sparsec.schedules.cpu.attention.mask import UNSEEN, PlainMask
from sparsec.schedules.cpu.attention.operands import Head, is_read_in_place
from sparsec.schedules.cpu.attention.softmax import capped, weight_of
from sparsec.schedules.cpu.encodings.widened import load_weights
from sparsec.schedules.cpu.few_tokens.lanes import join
from sparsec.schedules.cpu.integer.dot import across
from sparsec.schedules.cpu.panels import LINE
from sparsec.schedules.tir import (
    Expr,
    Function,
    Pointer,
    Register,
    ceil_div,
    divide,
    either,
    index,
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
    when,
)

MOST_QUERIES = 3

_BLOCK = 768  # keys at most. It does not follow the threads, so that the answers do not either
_STREAMS = 4  # distant runs of keys that are read side by side, which draws half as much again from memory
_RUN = 4  # keys of each stream whose values stay in the L1 cache between passes
_LOWEST = float(np.finfo(np.float32).min)
_EXTRA = 2  # after a partial result's features come its largest score and the sum of its weights

Locate = Callable[[Expr, Expr], Head]  # a head, from its sequence and the number of a query head


def takes_few(spec: Attention, cpu: Cpu) -> bool:
    return not (spec.grids or spec.packed) and all(
        is_read_in_place(heads) and heads.size % cpu.lanes == 0 for heads in (spec.key, spec.value)
    )


def attend_few(
    spec: Attention, cpu: Cpu, operands: Sequence[Locate], mask: PlainMask | None, sizes: tuple[Expr, Expr, Expr]
) -> None:
    """The operands are the query, key, value and result, and the sizes are the batch, queries and keys."""
    (query, key, value, result), (batch, queries, keys) = operands, sizes
    heads, depth, record = spec.query.count, spec.key.size, spec.value.size + _EXTRA
    group = math.gcd(heads // spec.key.count, heads // spec.value.count)
    blocks = let(tirx.max(ceil_div(keys, 2 * _BLOCK) * 2, index(1)))  # an even number shares out better
    rows = scratch(batch * queries * heads * depth)  # [sequence][query][head][feature]
    partial = scratch(batch * queries * blocks * heads * record)  # [sequence][query][block][head][record]

    with parallel(batch) as sequence:
        block = scratch(depth * LINE)
        with loop(depth) as feature:
            block[feature * LINE] = splat(0.0, LINE)
        with loop(heads) as head:
            query(sequence, head).gather(0, queries, block, LINE)
            with loop(queries) as lane, loop(depth) as feature:
                place = ((sequence * queries + lane) * heads + head) * depth + feature
                rows[place] = block[feature * LINE + lane] * splat(spec.scale, 1)

    with parallel(batch * (heads // group) * blocks) as task:
        number, pair = let(remainder(task, blocks)), let(divide(task, blocks))
        sequence, leader = let(divide(pair, heads // group)), let(remainder(pair, heads // group) * group)
        first, end = (let(divide(keys * (number + side), blocks)) for side in range(2))
        where = [*key(sequence, leader).row(first), *value(sequence, leader).row(first)]
        with loop(queries) as lane:
            for part in np.array_split(range(group), ceil_div(group, cpu.registers // _STREAMS - 1)):
                head, token = let(leader + int(part[0])), let(sequence * queries + lane)
                hidden, step = mask.rows(sequence, head, lane) if mask else (rows, 0)
                routine = _block_routine(_Shape(len(part), spec.key, spec.value, bool(mask), spec.cap), cpu)
                own = partial + ((token * blocks + number) * heads + head) * record
                invoke(routine, rows + (token * heads + head) * depth, *where, hidden, step, first, end, keys, own)

    with parallel(batch) as sequence:
        merged = scratch(spec.value.size * LINE)
        with loop(heads) as head:
            with loop(queries) as lane:
                records = partial + ((sequence * queries + lane) * blocks * heads + head) * record
                routine = _merge_routine(spec.value.size, spec.zero_nan, cpu)
                invoke(routine, records, heads * record, blocks, keys, merged + lane)
            result(sequence, head).scatter(index(0), queries, merged, LINE)


@dataclass(frozen=True)
class _Shape:
    heads: int  # that are computed together
    key: Heads
    value: Heads
    masked: bool
    cap: float


@kernel("attention_block")
def _block_routine(f: Function, shape: _Shape, cpu: Cpu) -> None:
    """Scores are kept as [head][step][stream], where a stream is a quarter of the block."""
    heads, record = range(shape.heads), shape.value.size + _EXTRA
    query = f.pointer("query")
    key, key_stride = f.pointer("key", shape.key.stored), f.integer("key_stride")
    value, value_stride = f.pointer("value", shape.value.stored), f.integer("value_stride")
    mask, mask_stride = f.pointer("mask"), f.integer("mask_stride")
    first, end, keys, result = f.integer("first"), f.integer("end"), f.integer("keys"), f.pointer("result")
    count = let(end - first)
    steps = let(ceil_div(count, _STREAMS))
    stored = scratch(shape.heads * (_BLOCK + LINE))
    scores = [stored + head * (_BLOCK + LINE) for head in heads]
    masks = [mask + head * mask_stride for head in heads] if shape.masked else []
    for head in heads:
        with loop(record) as at:
            result[head * record + at] = splat(0.0, 1)

    def tokens_at(step: Expr) -> list[Expr]:
        """Beyond the block, the last key stands in, with no weight."""
        return [let(smaller(step + stream * steps, count - 1)) for stream in range(_STREAMS)]

    def attend() -> None:
        with loop(steps) as step:
            tokens = tokens_at(step)
            found = _scores(shape, query, [key + token * key_stride for token in tokens], cpu)
            for head, score in zip(heads, found, strict=True):
                added = join([masks[head][first + token] for token in tokens]) if masks else splat(0.0, _STREAMS)
                scores[head][step * _STREAMS] = capped(score, shape.cap) + added
        for head in heads:
            with loop(count, steps * _STREAMS) as token:
                scores[head][remainder(token, steps) * _STREAMS + divide(token, steps)] = splat(-math.inf, 1)
            _exponentiate(scores[head], steps * _STREAMS, result + (head * record + shape.value.size), cpu.lanes)
        with loop(0, steps, _RUN) as start:
            width = (cpu.registers - 4) // shape.heads * cpu.lanes
            for low in range(0, shape.value.size, width):
                places = list(product(heads, range(low, min(low + width, shape.value.size), cpu.lanes)))
                sums = {(head, at): Register(result.load(head * record + at, cpu.lanes)) for head, at in places}
                with loop(start, smaller(start + _RUN, steps)) as step:
                    for stream, token in enumerate(tokens_at(step)):
                        weights = [let(splat(own[step * _STREAMS + stream], cpu.lanes)) for own in scores]
                        row = value + let(token * value_stride)
                        for at in sorted({at for _, at in places}):
                            vector = let(load_weights(row, at, cpu.lanes, cpu))
                            for head in heads:
                                sums[head, at].add(weights[head] * vector)
                for (head, at), total in sums.items():
                    result[head * record + at] = total.get()

    def skip() -> None:
        for head in heads:
            result[head * record + shape.value.size] = splat(_LOWEST, 1)

    seen = [_is_seen(row, first, end, keys, cpu.lanes) for row in masks]
    either(reduce(tirx.Or, seen) if seen else count > 0, attend, skip)


def _scores(shape: _Shape, query: Pointer, keys: list[Pointer], cpu: Cpu) -> list[Expr]:
    """For each head, a vector with each key's score."""
    depth, lanes = shape.key.size, cpu.lanes
    sums = [[Register(splat(0.0, lanes)) for _ in keys] for _ in range(shape.heads)]
    with loop(0, depth, lanes) as at:
        parts = [let(query.load(head * depth + at, lanes)) for head in range(shape.heads)]
        for number, key in enumerate(keys):
            vector = let(load_weights(key, at, lanes, cpu))
            for part, own in zip(parts, sums, strict=True):
                own[number].add(part * vector)
    return [_totals([let(total.get()) for total in own]) for own in sums]


def _totals(vectors: list[Expr]) -> Expr:
    """The sums of four vectors. The shuffles stay within 16 bytes until the last."""
    lanes = lanes_of(vectors[0])

    def pairs(left: Expr, right: Expr) -> Expr:
        picks = [four + side + at for four in range(0, lanes, 4) for side in (0, lanes) for at in (0, 2)]
        even, odd = (tirx.Shuffle([left, right], [pick + shift for pick in picks]) for shift in (0, 1))
        return let(even + odd)

    return across(pairs(pairs(*vectors[:2]), pairs(*vectors[2:])), operator.add, 4)


def _exponentiate(scores: Pointer, count: Expr, extra: Pointer, lanes: int) -> None:
    scores[count] = splat(-math.inf, lanes)
    largest, total = Register(splat(_LOWEST, lanes)), Register(splat(0.0, lanes))
    with loop(0, count, lanes) as at:
        largest.set(tirx.max(scores.load(at, lanes), largest.get()))
    top = across(largest.get(), tirx.max)
    with loop(0, count, lanes) as at:
        weight = weight_of(scores.load(at, lanes), splat(top, lanes))
        scores[at] = weight
        total.add(weight)
    extra[0], extra[1] = top, across(total.get(), operator.add)


def _is_seen(mask: Pointer, first: Expr, end: Expr, keys: Expr, lanes: int) -> Expr:
    """False where the mask hides the whole block, as a sliding window does."""
    seen = Register(tirx.const(1, "int32"))
    with when(tirx.And(end > first, mask[first] < splat(-UNSEEN, 1))):
        gap = _highest(mask, index(0), keys, lanes) - _highest(mask, first, end, lanes)
        seen.set(tirx.Not(gap > splat(UNSEEN, 1)).astype("int32"))
    return tirx.NE(seen.get(), tirx.const(0, "int32"))


def _highest(values: Pointer, first: Expr, end: Expr, lanes: int) -> Expr:
    whole, vector = let(end - remainder(end - first, lanes)), Register(splat(-math.inf, lanes))
    with loop(first, whole, lanes) as at:
        vector.set(tirx.max(values.load(at, lanes), vector.get()))
    highest = Register(across(vector.get(), tirx.max))
    with loop(whole, end) as at:
        highest.set(tirx.max(values[at], highest.get()))
    return highest.get()


@kernel("attention_merge")
def _merge_routine(f: Function, size: int, zero_nan: bool, cpu: Cpu) -> None:
    """From one head's partial results to a lane of [feature][LINE]. If every key is hidden by -inf, that is NaN."""
    records, stride, blocks = f.pointer("records"), f.integer("stride"), f.integer("blocks")
    keys, result = f.integer("keys"), f.pointer("result")
    top, total = Register(splat(_LOWEST, 1)), Register(tirx.Select(keys > 0, splat(0.0, 1), splat(1.0, 1)))
    with loop(blocks) as block:
        top.set(tirx.max(records[block * stride + size], top.get()))
    sums = scratch(size)
    with loop(0, size, cpu.lanes) as at:
        sums[at] = splat(0.0, cpu.lanes)
    with loop(blocks) as block:
        record = records + block * stride
        share = weight_of(record[size], top.get())
        total.add(share * record[size + 1])
        with loop(0, size, cpu.lanes) as at:
            sums[at] = sums.load(at, cpu.lanes) + splat(share, cpu.lanes) * record.load(at, cpu.lanes)
    factor = let(splat(1.0, 1) / total.get())
    with loop(size) as feature:
        answer = sums[feature] * factor
        result[feature * LINE] = tirx.Select(total.get() > 0, answer, splat(0.0, 1)) if zero_nan else answer
