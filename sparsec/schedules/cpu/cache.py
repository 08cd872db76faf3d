"""Add tokens to a decoder's cache, which is [batch][head][token][feature]."""

from tvm import tirx

from sparsec.hardware import Cpu
from sparsec.schedules.tir import (
    Expr,
    Function,
    Pointer,
    divide,
    index,
    invoke,
    kernel,
    let,
    loop,
    parallel,
    remainder,
    smaller,
    splat,
    when,
)

_LARGEST_HALF = 65504.0
_WORTH_THREADS = 1 << 14  # values


def converts_halves(cpu: Cpu) -> bool:
    return bool({"f16c", "asimd"} & set(cpu.features))


@kernel("append_cache")
def append_kernel(f: Function, dtype: str, stored: str, size: int, has_starts: bool, cpu: Cpu) -> None:
    """(past, new, the past's room, batch, heads, past tokens, new tokens, tokens, [each sequence's start], cache)

    A sequence has its past up to its start, then the new tokens, then zeros. If the cache is the past's own memory,
    only what changes is written.
    """
    past, new = f.pointer("past", dtype), f.pointer("new")
    past_room, batch, heads, held, fresh, length = f.integers("room", "batch", "heads", "held", "fresh", "length")
    starts = f.pointer("starts", "int64") if has_starts else None
    result = f.pointer("cache", stored)
    moved, room = let(_differ(past, result)), let(tirx.max(past_room, length))
    rows = let(batch * heads)
    tasks = let(tirx.Select(rows * tirx.Select(moved, length, fresh) * size < _WORTH_THREADS, index(1), rows))
    with parallel(tasks) as task, loop(divide(rows * task, tasks), divide(rows * (task + 1), tasks)) as row:
        start = let(smaller(starts[divide(row, heads)] if starts else held, length))
        kept, end = let(smaller(start, held)), let(smaller(start + fresh, length))
        own = result + let(row * room * size)
        with when(moved):
            invoke(convert_kernel(dtype, stored, cpu), past + row * past_room * size, kept * size, own)
        invoke(
            convert_kernel("float32", stored, cpu),
            new + row * fresh * size,
            (end - start) * size,
            own + start * size,
        )
        for first, last in ((kept, start), (end, length)):
            with loop(first * size, last * size) as at:
                own[at] = tirx.const(0, stored)


@kernel("convert_cache")
def convert_kernel(f: Function, given: str, wanted: str, cpu: Cpu) -> None:
    """(source, count, result). It leaves a lent cache, which is its own result, as it is."""
    source, count, result = f.pointer("source", given), f.integer("count"), f.pointer("result", wanted)
    whole = let(count - remainder(count, cpu.lanes))
    with when(_differ(source, result)):
        for first, end, lanes in ((0, whole, cpu.lanes), (whole, count, 1)):
            with loop(first, end, lanes) as at:
                value = let(source.load(at, lanes))
                if (given, wanted) == ("float32", "float16"):  # so written that a NaN passes
                    high, low = splat(_LARGEST_HALF, lanes), splat(-_LARGEST_HALF, lanes)
                    value = tirx.Select(value > high, high, tirx.Select(value < low, low, value))
                result[at] = value.astype(wanted + (f"x{lanes}" if lanes > 1 else ""))


def _differ(first: Pointer, second: Pointer) -> Expr:
    return tirx.NE(*(tirx.reinterpret("uint64", pointer.address) for pointer in (first, second)))
