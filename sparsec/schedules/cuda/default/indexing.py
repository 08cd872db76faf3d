"""Kernels for indices that come from data. Updates that may meet in one element are one thread's, in order."""

from math import prod

from tvm import tirx

from sparsec.schedules import tir
from sparsec.schedules.cpu.default.evaluate import storage_type
from sparsec.schedules.cpu.default.indexing import apply_update, offset_of, scattered_operands
from sparsec.schedules.cpu.default.work import unravel
from sparsec.schedules.cuda import device
from sparsec.schedules.tir import Expr, Pointer


def check_indices(dtype: str, axes: int, message: str) -> tirx.PrimFunc:
    """Wrap negative indices and refuse those out of range. Takes the indices, their tuple count and each limit.

    The later kernels still run, so a refused index becomes 0. An empty axis has no such place: the host refuses it.
    """
    with tir.function("check_indices", (dtype, axes, message, "cuda")) as f:
        indices, count = f.pointer("indices", dtype), f.integer("count")
        limits = [f.integer("limit") for _ in range(axes)]
        y = f.pointer("y", "int64")
        with tir.when(tirx.any(*(limit <= 0 for limit in limits))):
            tir.fail(message.replace("index {}", "every index"), 0)
        with device.each(count) as position:
            for axis, limit in enumerate(limits):
                given, at = tir.let(tir.index(indices[position * axes + axis])), position * axes + axis
                y[at] = tirx.Select(given < 0, given + limit, given)
                with tir.when(tirx.Or(given < -limit, given >= limit)):
                    y[at] = tir.index(0)
                    tir.fail(message, given)
    return f.built


@tir.kernel("scatter_elements")
def scatter_elements(f: tir.Function, rank: int, axis: int, dtype: str, update: str) -> None:
    """Takes the data, checked indices and updates, then the shapes of the data and of the indices."""
    data, indices, updates = scattered_operands(f, dtype)
    shape, extents = ([f.integer("size") for _ in range(rank)] for _ in range(2))
    y = f.pointer("y", storage_type(dtype))
    _copy(data, y, prod(shape))
    across = [*extents[:axis], 1, *extents[axis + 1 :]]
    with device.each(prod(across)) as line:
        place = unravel(line, across)
        with tir.loop(extents[axis]) as place[axis]:
            position = offset_of(place, extents)
            place[axis] = indices[position]
            apply_update(y + offset_of(place, shape), updates + position, dtype, update)


@tir.kernel("scatter_slices")
def scatter_slices(f: tir.Function, axes: int, dtype: str, update: str) -> None:
    """Takes the data, checked index tuples and updates, then the indexed extents, a slice's size and the count."""
    data, indices, updates = scattered_operands(f, dtype)
    shape = [f.integer("size") for _ in range(axes + 1)]
    count, y = f.integer("count"), f.pointer("y", storage_type(dtype))
    _copy(data, y, prod(shape))

    def scatter(position: Expr, at: Expr) -> None:
        place = [*(indices[position * axes + axis] for axis in range(axes)), at]
        apply_update(y + offset_of(place, shape), updates + (position * shape[-1] + at), dtype, update)

    if update == "update":  # ONNX allows no index twice
        with device.each(count * shape[-1]) as element:
            scatter(*device.split(element, shape[-1]))
    else:
        with device.each(shape[-1]) as at, tir.loop(count) as position:
            scatter(position, at)


def _copy(source: Pointer, target: Pointer, count: Expr) -> None:
    with device.each(count) as at:
        target[at] = source[at]
