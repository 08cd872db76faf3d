"""Attention as one kernel. A task is one head of one sequence, whose queries it takes a chunk at a time.

Vector lanes are queries, so the softmax needs no shuffle, and keys and values are read as scalars wherever they lie.
"""

from collections.abc import Sequence
from functools import partial

from tvm import tirx

from sparsec.hardware import Cpu
from sparsec.ops.attention import Attention, Heads, PlacedAttention
from sparsec.schedules.cpu.attention.chunk import attend_chunk
from sparsec.schedules.cpu.attention.few import MOST_QUERIES, Locate, attend_few, takes_few
from sparsec.schedules.cpu.attention.mask import PlainMask, Tile, TiledMask
from sparsec.schedules.cpu.attention.operands import Head, Rotary
from sparsec.schedules.cpu.attention.pairs import paired_keys, paired_values
from sparsec.schedules.cpu.attention.products import chunk_width
from sparsec.schedules.cpu.attention.softmax import SPARE_KEYS
from sparsec.schedules.cpu.panels import PANEL, width_of
from sparsec.schedules.tir import (
    Expr,
    Function,
    Pointer,
    ceil_div,
    divide,
    either,
    index,
    kernel,
    let,
    loop,
    parallel,
    remainder,
    scratch,
    smaller,
    splat,
    thread_count,
    when,
)

_TASKS_PER_THREAD = 3


@kernel("attention")
def attention_kernel(f: Function, placed: PlacedAttention, cpu: Cpu, in_pairs: bool) -> None:
    """(batch, queries, keys, query, key, value, *cos and sin, *tiled mask, *plain mask, *each cache's room, result)

    A packed batch has its offsets in place of the plain mask. Its queries and keys count the tokens of all sequences.
    """
    spec, width = placed.attention, chunk_width(cpu)
    heads, names = spec.query.count, ("query", "key", "value")
    sizes = batch, queries, keys = f.integer("batch"), f.integer("queries"), f.integer("keys")
    tensors = [f.pointer(name, getattr(spec, name).stored) for name in names]
    rotaries = [_rotary(f, name, getattr(spec, name), cpu) for name in names]
    mask = TiledMask(f, width) if spec.masked else None
    plain = PlainMask(f, keys) if spec.masked and not spec.packed else None
    offsets = f.pointer("offsets", "int64") if spec.packed else None
    rooms = [f.integer(f"{name}_room") if getattr(spec, name).layout == "cache" else None for name in names]
    result = f.pointer("result")

    def locator(where: Heads, tensor: Pointer, tokens: Expr, rotary: Rotary | None, room: Expr | None) -> Locate:
        def locate(sequence: Expr, head: Expr) -> Head:
            number = let(divide(head, heads // where.count))
            if not offsets:
                return Head(where, tensor, sequence, number, tokens, rotary, room)
            start = let(offsets[sequence])
            return Head(where, tensor, index(0), number, let(offsets[sequence + 1] - start), rotary, tokens, start)

        return locate

    operands = [*map(locator, spec.operands, tensors, (queries, keys, keys), rotaries, rooms)]
    operands.append(locator(placed.result, result, queries, None, None))
    if placed.result.layout == "panels":
        _clear_padding(result, queries if spec.packed else batch * queries, placed.result.features, cpu)
    many = partial(_attend_many, spec, cpu, operands, mask, sizes, in_pairs)
    if takes_few(spec, cpu):
        either(queries <= MOST_QUERIES, partial(attend_few, spec, cpu, operands, plain, sizes), many)
    else:
        many()


def _attend_many(
    spec: Attention,
    cpu: Cpu,
    operands: Sequence[Locate],
    mask: TiledMask | None,
    sizes: tuple[Expr, Expr, Expr],
    in_pairs: bool,
) -> None:
    (batch, queries, _), heads, width = sizes, spec.query.count, chunk_width(cpu)
    threads = thread_count()
    wanted = ceil_div(threads * _TASKS_PER_THREAD, batch * heads)
    parts = let(tirx.Select(threads == 1, index(1), smaller(wanted, ceil_div(queries, width))))
    with parallel(batch * heads * parts) as task:
        part, pair = let(remainder(task, parts)), let(divide(task, parts))
        sequence, head = let(divide(pair, heads)), let(remainder(pair, heads))
        query, key, value, output = (locate(sequence, head) for locate in operands)
        with when(part * width < query.tokens):
            key_view = paired_keys(key, cpu) if in_pairs else key.readable()
            value_view = paired_values(value, cpu) if in_pairs else value.readable()
            q, out = scratch(spec.query.size * width), scratch(spec.value.size * width)
            scores = scratch((key.tokens + SPARE_KEYS) * width)
            # Parts take turns, since a causal mask makes the later chunks longer.
            with loop(ceil_div(ceil_div(query.tokens, width) - part, parts)) as turn:
                chunk = let(turn * parts + part)
                first = let(chunk * width)
                count = let(smaller(query.tokens - first, width))
                with when(remainder(count, cpu.lanes) > 0), loop(spec.query.size) as feature:
                    q[feature * width + count - remainder(count, cpu.lanes)] = splat(0.0, cpu.lanes)
                query.gather(first, count, q, width)
                tile = mask.tile(sequence, head, chunk) if mask else Tile(key.tokens)
                attend_chunk(spec, cpu, q, key_view, value_view, tile, count, scores, out)
                output.scatter(first, count, out, width)


def _rotary(f: Function, name: str, heads: Heads, cpu: Cpu) -> Rotary | None:
    return Rotary(f.pointer(f"{name}_cos"), f.pointer(f"{name}_sin"), cpu) if heads.rotated else None


def _clear_padding(panels: Pointer, tokens: Expr, features: int, cpu: Cpu) -> None:
    """Later kernels compute on the lanes between the last token and the width, where a subnormal would be slow."""
    last = let(divide(tokens - 1, PANEL))
    held, width = let(tokens - last * PANEL), width_of(last, tokens, cpu)
    with loop(held - remainder(held, 8), width, 8) as token, loop(features) as feature:
        panels[(last * features + feature) * PANEL + token] = splat(0.0, 8)
