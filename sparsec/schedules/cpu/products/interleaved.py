"""The product for interleaved sliced ELL. Its lanes are tokens, or the rows of a slice when there is one token."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from tvm import tirx

from sparsec.formats.interleaved import Interleaved
from sparsec.schedules.cpu.encodings.widened import load_weights
from sparsec.schedules.cpu.few_tokens.lanes import join
from sparsec.schedules.cpu.panels import LINE, PANEL, granule, register_groups
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.cpu.products.tile import most_vectors, weight
from sparsec.schedules.tir import Expr, Register, either, index, let, loop, prefetch, scratch, smaller, splat, view

_AHEAD = 512  # values
_CHAINS = 6  # independent sums that are nearly enough for the multipliers


def rows_together(format: Interleaved, vectors: int) -> int:
    return next(rows for rows in (1, 2, 4, format.height) if rows * vectors >= _CHAINS or rows == format.height)


def multiply(format: Interleaved, on: Operands) -> None:
    if on.vectors * on.cpu.lanes > granule(on.cpu):
        _many_tokens(format, on)
    else:
        either(on.tokens < 2, partial(_one_token, format, on), partial(_many_tokens, format, on))


def _many_tokens(format: Interleaved, on: Operands) -> None:
    _, rows, _, columns, values = on.arrays
    lanes, together, walk = on.cpu.lanes, rows_together(format, on.vectors), _Walk(format, on)
    with walk.tiles() as start, walk.slices() as (number, first_row, begin, steps):
        x = view(on.x + start * PANEL)
        with loop(0, format.height, together) as member:
            prefetch(values + begin + member * LINE + _AHEAD)
            for row in range(together):
                prefetch(x + format.tile * PANEL + (number * format.height + member + row) * LINE)
            for token, vectors in register_groups(on.vectors, most_vectors(on.cpu, together, 1), lanes):
                places = [token + vector * lanes for vector in range(vectors)]
                sums = [[Register(splat(0.0, lanes)) for _ in places] for _ in range(together)]
                with loop(steps) as step:
                    entry = let(begin + step * format.height + member)
                    for row, own in enumerate(sums):
                        source = on.feature(x, index(columns[entry + row]))
                        factor = weight(values, entry + row, on.cpu)
                        for place, total in zip(places, own, strict=True):
                            total.add(factor * source.load(place, lanes))
                for row, own in enumerate(sums):
                    y = on.y + let(index(rows[first_row + member + row]) * PANEL)
                    for place, total in zip(places, own, strict=True):
                        y[place] = total.get() + y.load(place, lanes)


def _one_token(format: Interleaved, on: Operands) -> None:
    """The token's inputs and sums are first packed tight: in a panel, each has a cache line to itself."""
    _, rows, _, columns, values = on.arrays
    height, walk = format.height, _Walk(format, on)
    inputs, sums = scratch(format.tile), scratch(on.rows)
    with loop(on.rows) as row:
        sums[row] = on.y[row * PANEL]
    with walk.tiles() as start:
        with loop(smaller(on.columns - start, format.tile)) as column:
            inputs[column] = on.x[(start + column) * PANEL]
        with walk.slices() as (number, first_row, begin, steps):
            for ahead in range(2):
                prefetch(on.x + (start + format.tile + 2 * number + ahead) * PANEL)
            prefetch(columns + begin + 2 * _AHEAD)
            total = Register(splat(0.0, height))
            with loop(steps) as step:
                entry = let(begin + step * height)
                prefetch(values + entry + _AHEAD)
                # Loads limit this loop, so the columns come two to a load.
                pairs = [
                    let(index(tirx.reinterpret("uint16", columns.load(entry + at, 2)))) for at in range(0, height, 2)
                ]
                gathered = join([inputs[column] for pair in pairs for column in (pair & 255, pair >> 8)])
                total.add(load_weights(values, entry, height, on.cpu) * gathered)
            for member in range(height):
                row = let(index(rows[first_row + member]))
                sums[row] = sums[row] + tirx.Shuffle([total.get()], [member])
    with loop(on.rows) as row:
        on.y[row * PANEL] = sums[row]


class _Walk:
    def __init__(self, format: Interleaved, on: Operands) -> None:
        self._height, self._tiles, self._lengths = format.height, on.arrays[0], on.arrays[2]
        self._next_slice, self._next_entry = Register(index(0)), Register(index(0))

    @contextmanager
    def tiles(self) -> Iterator[Expr]:
        """Each tile's first column."""
        with loop(self._tiles[0]) as self._tile:
            yield let(index(self._tiles[2 * self._tile + 1]))

    @contextmanager
    def slices(self) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Each slice's number in its tile, where its rows and its entries start, and its steps."""
        with loop(self._tiles[2 * self._tile + 2]) as number:
            at, begin = let(self._next_slice.get()), let(self._next_entry.get())
            steps = let(index(self._lengths[at]))
            yield number, at * self._height, begin, steps
            self._next_slice.add(1)
            self._next_entry.add(steps * self._height)
