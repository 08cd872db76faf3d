"""Attention masks in tiles: [batch][head][chunk of queries][key][query], each of the first three possibly 1.

A tile keeps only the runs of keys that some of its queries can see, and a list of those runs. The kernel skips the
rest: padding, half of a causal mask, and all that lies outside a window or between blocks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from sparsec.schedules.cpu.panel_edges import transpose_routine
from sparsec.schedules.tir import (
    Expr,
    Function,
    Index,
    Pointer,
    Register,
    ceil_div,
    divide,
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

UNSEEN = 1e8  # so far below a query's highest mask value, no score gives a key any weight

_SHORTEST_GAP = 8  # fewer hidden keys are not worth a new run
_RUNS, _KEYS, _ADDS, _HEADER = range(4)  # a list's first words. Each run's first key and length follow


def list_size(keys: Any) -> Any:
    """Of a tile's list of runs."""
    return _HEADER + 2 * (keys // (_SHORTEST_GAP + 1) + 1)


@dataclass(frozen=True)
class Tile:
    """The keys that a chunk of queries attends to."""

    keys: Expr
    values: Pointer | None = None  # the mask of those keys alone
    adds: Index = 0  # whether any of those values is not zero
    listed: Pointer | None = None

    @contextmanager
    def runs(self) -> Iterator[tuple[Index, Expr, Index]]:
        """Each one's first key, its length, and the length of those before it."""
        if not self.listed:
            yield 0, self.keys, 0
            return
        done = Register(index(0))
        with loop(let(self.listed[_RUNS])) as run:
            length = let(self.listed[_HEADER + 2 * run + 1])
            yield let(self.listed[_HEADER + 2 * run]), length, let(done.get())
            done.add(length)


class TiledMask:
    """Declares a kernel's arguments: the tiles, their lists, and the sizes of the tiles' first four axes."""

    def __init__(self, f: Function, width: int) -> None:
        self._tiles, self._lists = f.pointer("mask"), f.pointer("mask_runs", "int64")
        self._sizes = [f.integer(f"mask_{axis}") for axis in ("batch", "heads", "chunks")]
        self._keys, self._width = f.integer("mask_keys"), width

    def tile(self, sequence: Expr, head: Expr, chunk: Expr) -> Tile:
        number = index(0)
        for at, size in zip((sequence, head, chunk), self._sizes, strict=True):
            number = number * size + smaller(at, size - 1)
        values, listed = (
            self._tiles + let(number * self._keys * self._width),
            self._lists + let(number * list_size(self._keys)),
        )
        return Tile(let(listed[_KEYS]), values, let(listed[_ADDS]), listed)


class PlainMask:
    """Declares a kernel's arguments: the mask as it was before tiling, then the sizes of its first three axes."""

    def __init__(self, f: Function, keys: Expr) -> None:
        self._values, self._keys = f.pointer("plain_mask"), keys
        self._sizes = [f.integer(f"plain_mask_{axis}") for axis in ("batch", "heads", "queries")]

    def rows(self, sequence: Expr, head: Expr, query: Expr) -> tuple[Pointer, Expr]:
        """One query's row, and the distance to the next head's."""
        number = index(0)
        for at, size in zip((sequence, head, query), self._sizes, strict=True):
            number = number * size + smaller(at, size - 1)
        return self._values + number * self._keys, smaller(self._sizes[1] - 1, 1) * self._sizes[2] * self._keys


@kernel("tile_mask")
def tile_mask_kernel(f: Function, width: int, skips: bool, packed: bool) -> None:
    """(batch, heads, queries, keys, mask, tiles, lists). Lanes past the last query repeat it, so one can serve for all.

    For a packed batch, the mask's own batch size, the offsets and the rows follow the mask, and a sequence's tiles are
    those of its kept tokens.
    """
    batch, heads, queries, keys = f.integers("batch", "heads", "queries", "keys")
    mask = f.pointer("mask")
    if packed:
        sequences, offsets, kept = f.integer("sequences"), f.pointer("offsets", "int64"), f.pointer("rows", "int64")
    tiles, lists = f.pointer("tiles"), f.pointer("lists", "int64")
    chunks = let(ceil_div(queries, width))
    with parallel(batch * heads * chunks) as task:
        matrix, first = let(divide(task, chunks)), let(remainder(task, chunks) * width)
        tile, listed = tiles + let(task * keys * width), lists + let(task * list_size(keys))

        def fill(rows: Pointer, count: Expr, length: Expr) -> None:
            with when(count < width), loop(length) as key:
                tile[key * width] = splat(rows[(count - 1) * length + key], width)
            invoke(transpose_routine(), rows, length, tile, width, count, length)
            _list_runs(tile, length, width, listed, skips)

        if not packed:
            fill(mask + let((matrix * queries + first) * keys), let(smaller(queries - first, width)), keys)
        else:
            sequence = let(divide(matrix, heads))
            places, length = kept + let(offsets[sequence]), let(offsets[sequence + 1] - offsets[sequence])
            count = let(smaller(smaller(queries, length) - first, width))
            own = let(smaller(sequence, sequences - 1) * heads + remainder(matrix, heads))
            with when(count > 0):
                rows = scratch(count * length)
                with loop(count) as lane:
                    query = smaller(places[first + lane] - sequence * keys, queries - 1)
                    row = mask + let((own * queries + query - sequence) * keys)
                    with loop(length) as key:
                        rows[lane * length + key] = row[places[key]]
                fill(rows, count, length)


def _list_runs(tile: Pointer, keys: Expr, width: int, listed: Pointer, skips: bool) -> None:
    """Moves the rows of the keys that are kept to the front. The comparison lets a NaN, or a row of -inf, be seen."""
    lanes = width & -width  # a power of two, which LLVM keeps in registers
    places = range(0, width, lanes)
    highest, sizes = [Register(splat(float("-inf"), lanes)) for _ in places], Register(splat(0.0, lanes))
    with loop(keys) as key:
        for at, top in zip(places, highest, strict=True):
            top.set(tirx.max(tile.load(key * width + at, lanes), top.get()))
    runs, end, kept = Register(index(0)), Register(index(-_SHORTEST_GAP)), Register(index(0))
    with loop(keys) as key:
        seen, limit = splat(0.0, lanes), splat(UNSEEN if skips else float("inf"), lanes)
        for at, top in zip(places, highest, strict=True):
            seen = tirx.Select(top.get() - tile.load(key * width + at, lanes) > limit, seen, splat(1.0, lanes))
        with when(_any(seen)):
            with when(key - end.get() >= _SHORTEST_GAP):
                listed[_HEADER + 2 * runs.get()] = key
                runs.add(index(1))
                end.set(key)
            with loop(let(end.get()), key + 1) as moved:
                for at in places:
                    tile[kept.get() * width + at] = values = let(tile.load(moved * width + at, lanes))
                    sizes.add(tirx.abs(values))
                kept.add(index(1))
            end.set(key + 1)
            listed[_HEADER + 2 * runs.get() - 1] = key + 1 - listed[_HEADER + 2 * runs.get() - 2]
    listed[_RUNS], listed[_KEYS], listed[_ADDS] = runs.get(), kept.get(), index(_any(sizes.get()))


def _any(vector: Expr) -> Expr:
    """Whether a lane is not zero. None is negative."""
    while half := lanes_of(vector) // 2:
        vector = let(vector)
        vector = tirx.Shuffle([vector], list(range(half))) + tirx.Shuffle([vector], list(range(half, 2 * half)))
    return tirx.Not(tirx.EQ(vector, splat(0.0, 1)))
