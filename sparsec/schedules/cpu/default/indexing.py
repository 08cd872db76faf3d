"""Kernels for indices that come from data: checking them, and scattering by them."""

import operator
from collections.abc import Callable, Iterator
from functools import cache
from math import prod

from tvm import tirx

from sparsec.schedules import tir
from sparsec.schedules.cpu.default.evaluate import decode, encode, extreme, storage_type
from sparsec.schedules.cpu.default.work import unravel
from sparsec.schedules.tir import Expr, Pointer


def _larger(first: Expr, second: Expr) -> Expr:
    return extreme(first, second, largest=True)


def _smaller(first: Expr, second: Expr) -> Expr:
    return extreme(first, second, largest=False)


UPDATES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "update": lambda _, new: new,
    "add": operator.add,
    "mul": operator.mul,
    "max": _larger,
    "min": _smaller,
}


def check_indices(dtype: str, axes: int, message: str) -> tirx.PrimFunc:
    """Wrap negative indices and refuse those out of range. Takes the indices, their tuple count and each limit."""
    with tir.function("check_indices", (dtype, axes, message)) as f:
        indices, count = f.pointer("indices", dtype), f.integer("count")
        limits = [f.integer("limit") for _ in range(axes)]
        y = f.pointer("y", "int64")

        def entries() -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
            """A place, its index, whether that is valid, and its limit."""
            with tir.loop(count) as position:
                for axis, limit in enumerate(limits):
                    given = tir.let(tir.index(indices[position * axes + axis]))
                    yield position * axes + axis, given, tir.let(tirx.And(given >= -limit, given < limit)), limit

        faults = tir.Register(tir.index(0))  # a sum, unlike a search, is vectorised
        for at, given, valid, limit in entries():
            y[at] = tirx.Select(valid, tirx.Select(given < 0, given + limit, given), tir.index(0))
            faults.add(tir.index(tirx.Not(valid)))
        with tir.when(faults.get() > 0):
            for _, given, valid, _ in entries():
                with tir.when(tirx.And(tirx.Not(valid), faults.get() > 0)):
                    tir.fail(message, given)
                    faults.set(tir.index(0))
    return f.built


@cache
def scatter_elements(rank: int, axis: int, dtype: str, update: str) -> tirx.PrimFunc:
    """Takes the data, checked indices and updates, then the shapes of the data and of the indices."""
    with tir.function("scatter_elements", (rank, axis, dtype, update)) as f:
        data, indices = f.pointer("data", storage_type(dtype)), f.pointer("indices", "int64")
        updates = f.pointer("updates", storage_type(dtype))
        shape, extents = ([f.integer("size") for _ in range(rank)] for _ in range(2))
        y = f.pointer("y", storage_type(dtype))
        _copy(data, y, prod(shape))
        with tir.loop(prod(extents)) as position:
            place = unravel(position, extents)
            place[axis] = indices[position]
            offset = tir.let(sum(at * prod(shape[number + 1 :]) for number, at in enumerate(place)))
            apply_update(y + offset, updates + position, dtype, update)
    return f.built


@cache
def scatter_slices(axes: int, dtype: str, update: str) -> tirx.PrimFunc:
    """Takes the data, checked index tuples and updates, then the indexed extents, a slice's size and the count."""
    with tir.function("scatter_slices", (axes, dtype, update)) as f:
        data, indices = f.pointer("data", storage_type(dtype)), f.pointer("indices", "int64")
        updates = f.pointer("updates", storage_type(dtype))
        shape = [f.integer("size") for _ in range(axes + 1)]
        count, y = f.integer("count"), f.pointer("y", storage_type(dtype))
        _copy(data, y, prod(shape))
        with tir.loop(count) as position:
            offset = tir.let(sum(indices[position * axes + axis] * prod(shape[axis + 1 :]) for axis in range(axes)))
            with tir.loop(shape[-1]) as at:
                apply_update(y + (offset + at), updates + (position * shape[-1] + at), dtype, update)
    return f.built


def _copy(source: Pointer, target: Pointer, count: Expr) -> None:
    with tir.loop(count) as at:
        target[at] = source[at]


def apply_update(target: Pointer, source: Pointer, dtype: str, update: str) -> None:
    old, new = (pointer[0] if dtype == "bool" else decode(pointer[0], dtype) for pointer in (target, source))
    value = UPDATES[update](old, new)
    target[0] = encode(value.astype("bool") if dtype == "bool" else value, dtype)
