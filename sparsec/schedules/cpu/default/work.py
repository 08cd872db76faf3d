"""Share a loop among threads only when there is enough work to pay for waking them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from sparsec.schedules import tir
from sparsec.schedules.tir import Expr, Index

_TASK_ELEMENTS = 1 << 15  # about ten microseconds of a streaming loop


@contextmanager
def spread(units: Index, elements: Index) -> Iterator[Expr]:
    """Loop over independent units of work, which together touch this many elements."""
    if isinstance(elements, int) and elements <= _TASK_ELEMENTS:
        with tir.loop(units) as unit:
            yield unit
        return
    units = tir.let(tir.index(units))
    tasks = tir.let(tir.smaller(units, tir.divide(elements, _TASK_ELEMENTS) + 1))
    with tir.parallel(tasks) as task:
        with tir.loop(tir.let(tir.divide(task * units, tasks)), tir.let(tir.divide((task + 1) * units, tasks))) as unit:
            yield unit


def unravel(position: Index, extents: Sequence[Index]) -> list[Index]:
    """The row-major coordinates of a position."""
    coordinates = []
    for extent in reversed(extents[1:]):
        coordinates.append(tir.let(tir.remainder(position, extent)))
        position = tir.let(tir.divide(position, extent))
    return [position, *reversed(coordinates)] if extents else []


def larger(first: Index, second: Index) -> Index:
    if isinstance(first, int) and isinstance(second, int):
        return max(first, second)
    return tirx.max(tir.index(first), tir.index(second))
