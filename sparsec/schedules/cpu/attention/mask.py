"""Attention masks in tiles: [batch][head][chunk of queries][key][query], each of the first three possibly 1.

A tile's extra last row says how many keys its queries can see. The kernel skips the rest, which are most of the
padding of a batch, and half of a causal mask.
"""

from functools import cache

from tvm import tirx

from sparsec.schedules.cpu.panel_edges import transpose_routine
from sparsec.schedules.tir import (
    Expr,
    Function,
    Pointer,
    Register,
    ceil_div,
    divide,
    function,
    index,
    invoke,
    let,
    loop,
    parallel,
    remainder,
    smaller,
    splat,
    when,
)

UNSEEN = 1e8  # so far below a query's highest mask value, no score gives a key any weight


class TiledMask:
    """Declares a kernel's arguments: the tiles, then the sizes of their first three axes."""

    def __init__(self, f: Function, keys: Expr, width: int) -> None:
        self._tiles = f.pointer("mask")
        self._sizes = [f.integer(f"mask_{axis}") for axis in ("batch", "heads", "chunks")]
        self._keys, self._width = keys, width

    def tile(self, sequence: Expr, head: Expr, chunk: Expr) -> tuple[Pointer, Expr]:
        """With the number of keys that count."""
        number = index(0)
        for at, size in zip((sequence, head, chunk), self._sizes, strict=True):
            number = number * size + smaller(at, size - 1)
        tile = self._tiles + let(number * (self._keys + 1) * self._width)
        return tile, let(index(tirx.reinterpret("int32", tile[self._keys * self._width])))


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


@cache
def tile_mask_kernel(width: int) -> tirx.PrimFunc:
    """(matrices, queries, keys, mask, tiles). Lanes past the last query repeat it, so one query serves for all."""
    with function("tile_mask", width) as f:
        matrices, queries, keys = f.integer("matrices"), f.integer("queries"), f.integer("keys")
        mask, tiles = f.pointer("mask"), f.pointer("tiles")
        chunks = let(ceil_div(queries, width))
        with parallel(matrices * chunks) as task:
            first = let(remainder(task, chunks) * width)
            count = let(smaller(queries - first, width))
            rows = mask + let((divide(task, chunks) * queries + first) * keys)
            tile = tiles + let(task * (keys + 1) * width)
            with when(count < width), loop(keys) as key:
                tile[key * width] = splat(rows[(count - 1) * keys + key], width)
            invoke(transpose_routine(), rows, keys, tile, width, count, keys)
            tile[keys * width] = tirx.reinterpret("float32", _seen_keys(tile, keys, width).astype("int32"))
    return f.built


def _seen_keys(tile: Pointer, keys: Expr, width: int) -> Expr:
    """One more than the last key that any query sees. The comparison lets a NaN, or a row of -inf, be seen."""
    highest, ends = Register(splat(float("-inf"), width)), Register(splat(tirx.const(0, "int32"), width))
    with loop(keys) as key:
        highest.set(tirx.max(tile.load(key * width, width), highest.get()))
    with loop(keys) as key:
        unseen = highest.get() - tile.load(key * width, width) > splat(UNSEEN, width)
        ends.set(tirx.Select(unseen, ends.get(), splat((key + 1).astype("int32"), width)))
    last, seen = let(ends.get()), Register(tirx.const(0, "int32"))
    for lane in range(width):
        seen.set(tirx.max(seen.get(), tirx.Shuffle([last], [lane])))
    return seen.get()
