"""Sparse 4-bit weights as 2:16 under a sliding window, so that one byte shuffle fetches their inputs."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from sparsec.formats.few_tokens.base import Named, starts_of
from sparsec.formats.few_tokens.grouped import SHORTEST_SPAN, STREAMS, Grouped
from sparsec.sparsity.pattern import Pattern
from sparsec.sparsity.quantised import QuantisedMatrix

if TYPE_CHECKING:
    from sparsec.schedules.cpu.encodings.grouped import GroupedLevels

WINDOW = 16  # inputs
SLAB = 16  # rows
STEP_BYTES = 2 * SLAB

_MOST_MAGNITUDE = (2**15 - 1) // 127  # of a span's levels together, for their sum to fit 16 bits
_LEAST_ZEROS = 0.5  # with fewer it is larger than dense, as a weight takes twice the bits, so an estimate will do
_SLACK = 1.3


@dataclass(frozen=True, kw_only=True)
class GroupedWindows(Grouped):
    """In a step, each row of a slab has two weights within the same 16 inputs, and then the window moves on.

    `entries` is [stream][step][row][2], each a stored level above a place in the window. `moves` is [step][stream],
    `starts` finds each tile's steps, and `steps` is their number. Every span has a step, and no step is in two.
    """

    family = "window"
    name = "window-int4"
    array_names = ("cuts", "steps", "starts", "moves", "zeros", "scales", "entries")

    slab: int = SLAB
    steps: int = field(default=0, compare=False, repr=False)  # of all slabs, for the weight that it was fitted to

    @staticmethod
    def fitted(matrix: QuantisedMatrix, coding: "GroupedLevels", threads: int) -> "GroupedWindows":
        if coding.level_bits > 4 or matrix.sparsity <= _LEAST_ZEROS:
            safe = replace(coding, span=min(coding.span, 2 * SHORTEST_SPAN if coding.zero_point else SHORTEST_SPAN))
            return GroupedWindows(coding=safe, threads=threads, steps=round(_SLACK * matrix.nonzeros / STEP_BYTES))
        rows = -(-matrix.shape[0] // (STREAMS * SLAB)) * STREAMS * SLAB
        levels = coding.levels(matrix, rows)
        while coding.span > SHORTEST_SPAN and np.abs(levels).sum(axis=2, dtype=np.int16).max() > _MOST_MAGNITUDE:
            coding = replace(coding, span=coding.span // 2)
            levels = coding.levels(matrix, rows)
        steps = _tile_steps(_cell_steps(list(_sweep(levels)), levels.shape)).sum() * STREAMS
        return GroupedWindows(coding=coding, threads=threads, steps=int(steps))

    def refusal(self, pattern: Pattern) -> str | None:
        if self.coding.level_bits > 4:
            return "its levels need over 4 bits"
        return super().refusal(pattern)

    def values(self, pattern: Pattern) -> float:
        return self.steps * STEP_BYTES

    def level_bytes(self, pattern: Pattern) -> int:
        return self.steps * (STEP_BYTES + 1)

    def pack_levels(self, levels: np.ndarray, zeros: np.ndarray) -> Named:
        (rows, spans, span), sweep = levels.shape, list(_sweep(levels))
        counts = _cell_steps(sweep, levels.shape)
        starts = starts_of([_tile_steps(counts)])
        slab = np.arange(rows // SLAB)[:, None]
        firsts = (slab % STREAMS * int(starts[-1]) + starts[slab // STREAMS] + counts.cumsum(axis=1) - counts).ravel()

        # A step starts as padding, in the cell that it belongs to. A short stream's last cell takes the spare ones.
        order = np.argsort(firsts)
        owner = order.repeat(np.diff(firsts[order], append=STREAMS * int(starts[-1])))
        own_zeros = np.broadcast_to(zeros, (rows, spans)).reshape(-1, SLAB, spans).swapaxes(1, 2).reshape(-1, SLAB)
        entries = (own_zeros[owner] << 4)[:, :, None].repeat(2, axis=2)
        windows = np.zeros(len(owner), np.int64)
        for number, (cells, window, places, found) in enumerate(sweep):
            steps = firsts[cells] + number
            entries[steps] += (found * 16 + places).astype(np.uint8)
            windows[steps] = window
        columns = (owner % spans * span + windows).reshape(STREAMS, -1)
        moves = np.diff(columns, axis=1, prepend=0)
        moves[:, starts[:-1]] = columns[:, starts[:-1]]
        forwards = np.maximum(moves, 0)  # only spare steps would move back
        return {
            "steps": starts[-1:],
            "starts": starts,
            "moves": forwards.T.astype(np.uint8).ravel(),
            "entries": entries.ravel(),
        }

    def unpack_levels(self, arrays: Named, zeros: np.ndarray) -> np.ndarray:
        starts, span = arrays["starts"], self.coding.span
        tile = np.arange(len(starts) - 1).repeat(np.diff(starts))
        moved = arrays["moves"].reshape(-1, STREAMS).T.cumsum(axis=1, dtype=np.int64)
        windows = (moved - np.pad(moved, ((0, 0), (1, 0)))[:, starts[tile]])[:, :, None, None]
        entries = arrays["entries"].reshape(STREAMS, -1, SLAB, 2)
        rows = ((tile * STREAMS + np.arange(STREAMS)[:, None]) * SLAB)[:, :, None, None] + np.arange(SLAB)[:, None]
        levels = np.zeros((*zeros.shape[:2], span), np.int16)
        found = (entries >> 4) - zeros[rows, windows // span, 0]
        np.add.at(levels, (rows, windows // span, windows % span + (entries & 15)), found)
        return levels


Sweep = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def _sweep(levels: np.ndarray) -> Iterator[Sweep]:
    """The next step of every cell, a span of a slab, that has weights left. Each window starts at the first of them.

    Gives those cells, their windows, and places in them and levels as [cell][row][2].
    """
    rows, spans, span = levels.shape
    lines = levels.reshape(rows // SLAB, SLAB, spans, span).swapaxes(1, 2).reshape(-1, span)
    kept = np.flatnonzero(lines)
    columns, values = (np.append(part, 0).astype(np.int16) for part in (kept % span, lines.ravel()[kept]))
    bounds = np.searchsorted(kept, np.arange(len(lines) + 1) * span)
    cells, at, ends = np.arange(len(lines) // SLAB), bounds[:-1].reshape(-1, SLAB), bounds[1:].reshape(-1, SLAB)
    while (busy := (at < ends).any(axis=1)).any():
        cells, at, ends = cells[busy], at[busy], ends[busy]
        pairs = np.minimum(at[:, :, None] + np.arange(2), len(kept))
        coming = np.where(pairs < ends[:, :, None], columns[pairs], span + WINDOW)
        window = coming[:, :, 0].min(axis=1)
        places = coming - window[:, None, None]
        taken = places < WINDOW
        yield cells, window, places * taken, values[pairs] * taken
        at = at + taken[:, :, 0] + taken[:, :, 1]


def _cell_steps(sweep: list[Sweep], shape: tuple[int, ...]) -> np.ndarray:
    """As [slab][span]."""
    counts = np.ones(shape[0] // SLAB * shape[1], np.int64)
    for number, (cells, *_) in enumerate(sweep, 1):
        counts[cells] = number
    return counts.reshape(-1, shape[1])


def _tile_steps(counts: np.ndarray) -> np.ndarray:
    return np.asarray(counts.sum(axis=1).reshape(-1, STREAMS).max(axis=1))
