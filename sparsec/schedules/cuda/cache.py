"""Add tokens to a decoder's cache on the GPU. The arguments are those of the CPU's kernels."""

from tvm import tirx

from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.device import HALF, Array, real, split
from sparsec.schedules.tir import Expr

_LARGEST_HALF = 65504.0


@tir.kernel("append_cache")
def append_kernel(f: tir.Function, dtype: str, stored: str, size: int, has_starts: bool) -> None:
    """In the past's own memory, the grid covers only the new tokens, so each step of a decoder runs the same graph."""
    # The past and the cache may be one array.
    past, new = device.argument(f, f"{device.EXCHANGED}_past", dtype), device.argument(f, "fresh")
    past_room, batch, heads, held, fresh, length = f.integers("room", "batch", "heads", "held", "count", "length")
    starts = device.argument(f, "starts", "int64") if has_starts else None
    result = device.argument(f, f"{device.EXCHANGED}_cache", stored)
    room = tir.let(tirx.max(past_room, length))
    moved = _differ(past, result)
    covered = tir.let(tirx.Select(moved > 0, length, tirx.max(fresh, tir.index(1))))
    with device.each(batch * heads * covered * size) as item:
        place, feature = split(item, size)
        row, first = split(place, covered)
        start = tir.let(tirx.min(starts[tirx.truncdiv(row, heads)] if starts else held, length))
        kept = tir.let(tirx.min(start, held))
        first = tir.let(tirx.Select(moved > 0, first, kept + first))
        with tir.loop(tir.ceil_div(tirx.max(length - first, tir.index(0)), covered)) as turn:
            token, value = tir.let(first + turn * covered), device.zeros(1)
            with tir.when(token < kept):
                value[0] = past.floats((row * past_room + token) * size + feature)[0]
            with tir.when(tirx.all(token >= start, token < start + fresh)):
                value[0] = new[(row * fresh + token - start) * size + feature]
            result.store_floats((row * room + token) * size + feature, [_within_range(value[0], result)])


@tir.kernel("convert_cache")
def convert_kernel(f: tir.Function, given: str, wanted: str) -> None:
    """It leaves a lent cache, which is its own result, as it is."""
    source, count, result = (
        device.argument(f, "source", given),
        f.integer("count"),
        device.argument(f, "result", wanted),
    )
    with device.each(count * _differ(source, result)) as at:
        result.store_floats(at, [_within_range(source.floats(at)[0], result)])


def _within_range(value: Expr, array: Array) -> Expr:
    return tirx.min(tirx.max(value, real(-_LARGEST_HALF)), real(_LARGEST_HALF)) if array.dtype == HALF else value


def _differ(first: Array, second: Array) -> Expr:
    """1 or 0."""
    return tir.let(tirx.NE(*(tirx.reinterpret("uint64", array.address()) for array in (first, second))).astype("int64"))
