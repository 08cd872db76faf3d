"""Kernels for indices that come from data: checking them, and scattering by them."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from math import prod

from tvm import tirx

from sparsec.schedules import tir
from sparsec.schedules.cpu.default.evaluate import decode, encode, extreme, storage_type
from sparsec.schedules.cpu.default.work import unravel
from sparsec.schedules.tir import Expr, Pointer

UPDATES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "update": lambda _, new: new,
    "add": operator.add,
    "mul": operator.mul,
    "max": partial(extreme, largest=True),
    "min": partial(extreme, largest=False),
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


@tir.kernel("scatter_elements")
def scatter_elements(f: tir.Function, rank: int, axis: int, dtype: str, update: str) -> None:
    """Takes the data, checked indices and updates, then the shapes of the data and of the indices."""
    data, indices, updates = scattered_operands(f, dtype)
    shape, extents = ([f.integer("size") for _ in range(rank)] for _ in range(2))
    y = f.pointer("y", storage_type(dtype))
    _copy(data, y, prod(shape))
    with tir.loop(prod(extents)) as position:
        place = unravel(position, extents)
        place[axis] = indices[position]
        apply_update(y + offset_of(place, shape), updates + position, dtype, update)


@tir.kernel("scatter_slices")
def scatter_slices(f: tir.Function, axes: int, dtype: str, update: str) -> None:
    """Takes the data, checked index tuples and updates, then the indexed extents, a slice's size and the count."""
    data, indices, updates = scattered_operands(f, dtype)
    shape = [f.integer("size") for _ in range(axes + 1)]
    count, y = f.integer("count"), f.pointer("y", storage_type(dtype))
    _copy(data, y, prod(shape))
    with tir.loop(count) as position:
        offset = offset_of([indices[position * axes + axis] for axis in range(axes)], shape)
        with tir.loop(shape[-1]) as at:
            apply_update(y + (offset + at), updates + (position * shape[-1] + at), dtype, update)


def scattered_operands(f: tir.Function, dtype: str) -> tuple[Pointer, Pointer, Pointer]:
    return (
        f.pointer("data", storage_type(dtype)),
        f.pointer("indices", "int64"),
        f.pointer("updates", storage_type(dtype)),
    )


def offset_of(place: list[Expr], shape: list[Expr]) -> Expr:
    return tir.let(sum(at * prod(shape[axis + 1 :]) for axis, at in enumerate(place)))


def _copy(source: Pointer, target: Pointer, count: Expr) -> None:
    with tir.loop(count) as at:
        target[at] = source[at]


def apply_update(target: Pointer, source: Pointer, dtype: str, update: str) -> None:
    old, new = (pointer[0] if dtype == "bool" else decode(pointer[0], dtype) for pointer in (target, source))
    value = UPDATES[update](old, new)
    target[0] = encode(value.astype("bool") if dtype == "bool" else value, dtype)
