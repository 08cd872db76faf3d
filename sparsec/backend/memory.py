"""Give each intermediate tensor a slot, shared with others whose lives do not overlap its own."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sparsec.ir import Size
from sparsec.schedules.tir import Expr


@dataclass(eq=False)
class Storage:
    """The memory of one kernel result, and of every view of it."""

    first: int  # the step that writes it
    last: int  # the last step that reads it
    typical_bytes: int  # with a guess for each dynamic size; a slot grows to the true size at run time
    slot: int = -1
    output: int | None = None  # the caller's output that it is written straight into
    reply: tuple[Expr, ...] = ()  # the cells of that output, if its sizes are known before it is written
    sizes: tuple[Size, ...] = ()  # those, as the reply has them
    allocated: int | None = None  # the number of cells when it was allocated, if that happens in one place


def assign_slots(storages: Sequence[Storage]) -> int:
    """Takes the storages in order of their first step, and returns the number of slots."""
    sizes: list[int] = []
    free: dict[int, list[int]] = {}  # by size; the slot freed last is the likeliest to be in the cache
    ending: dict[int, list[int]] = defaultdict(list)
    step = 0
    for storage in storages:
        if storage.output is not None:
            continue
        for finished in range(step, storage.first):
            for slot in ending.pop(finished, ()):
                free.setdefault(sizes[slot], []).append(slot)
        step = storage.first
        if free:
            size = _best_fit(free, storage.typical_bytes)
            storage.slot = free[size].pop()
            if not free[size]:
                del free[size]
            sizes[storage.slot] = max(size, storage.typical_bytes)
        else:
            storage.slot = len(sizes)
            sizes.append(storage.typical_bytes)
        ending[storage.last].append(storage.slot)
    return len(sizes)


def _best_fit(sizes: dict[int, list[int]], wanted: int) -> int:
    return min((size for size in sizes if size >= wanted), default=max(sizes))
