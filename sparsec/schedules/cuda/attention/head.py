"""What all attention kernels do alike: find a block's head, read it, mask its scores and store its result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from math import inf

import numpy as np
from tvm import tirx

from sparsec.ops.attention import Attention, Heads
from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.device import WARP, Array, blocks_of, narrow, real, split, wide
from sparsec.schedules.tir import Expr, Index

WARPS = 4
THREADS = WARPS * WARP


@dataclass(frozen=True)
class Operand:
    """One head of a query, key or value."""

    heads: Heads
    array: Array
    tables: tuple[Array, ...]
    tokens: Expr
    first_row: Expr  # of the sequence, among the tokens of all
    start: Expr  # of the head's first token

    def read(self, token: Expr, feature: Expr) -> Expr:
        """Zero beyond the last token and the last feature."""
        return device.guarded(self._holds(token, feature), lambda: self._rotated(token, feature))

    def read_run(self, token: Expr, feature: Expr, count: int) -> list[Expr]:
        """Consecutive features, from a multiple of `count`. The head must have a token."""
        if not self._is_aligned(count):
            return [self.read(token, feature + i) for i in range(count)]
        present, source = self._place(token, feature)
        return [tirx.Select(present, value, real(0)) for value in self.array.floats(source, count)]

    def stage(
        self, into: Array, at: int, pitch: int, corner: tuple[Index, Index], shape: tuple[int, int], thread: Expr
    ) -> None:
        """Copy (tokens, features) to shared memory, in that array's type. `await_staging` must follow."""
        chunk = 16 // np.dtype(into.dtype).itemsize
        count = chunk if self._is_aligned(chunk) else 1
        with device.loop(thread, shape[0] * shape[1] // count, THREADS) as item:
            row, run = split(item, shape[1] // count)
            token, feature, to = corner[0] + row, corner[1] + run * count, tir.let(at + row * pitch + run * count)
            if count == chunk and into.dtype == self.array.dtype:
                present, source = self._place(token, feature)
                size = tirx.Select(present, 16, 0)
                device.call("sparsec_copy", into.shared_address(to), self.array.address(source), size)
            else:
                into.store_floats(to, self.read_run(token, feature, count))

    def _is_aligned(self, count: int) -> bool:
        heads = self.heads
        offsets = (heads.features, heads.start, heads.step) if heads.layout == "tokens" else ()
        return not heads.rotated and not any(size % count for size in (heads.size, *offsets))

    def _holds(self, token: Expr, feature: Expr) -> Expr:
        return tirx.all(token < self.tokens, feature < self.heads.size)

    def _place(self, token: Expr, feature: Expr) -> tuple[Expr, Expr]:
        """Whether the head holds it, and a place that can be read in any case."""
        present = tir.let(self._holds(token, feature))
        return present, tir.let(tirx.Select(present, self._start(token) + feature, wide(0)))

    def _start(self, token: Expr) -> Expr:
        return tir.let(
            self.start + wide(token) * (self.heads.features if self.heads.layout == "tokens" else self.heads.size)
        )

    def _rotated(self, token: Expr, feature: Expr) -> Expr:
        heads, row, start = self.heads, self.first_row + token, self._start(token)
        value, half = device.holding(self.array.floats(start + feature)), heads.rotated // 2
        if heads.rotated:
            with device.provided(feature < heads.rotated, heads.rotated < heads.size):
                cos, sin = (table[row * heads.rotated + feature] for table in self.tables)
                is_first, apart = ((feature & 1) == 0, 1) if heads.interleaved else (feature < half, half)
                (partner,) = self.array.floats(start + tirx.Select(is_first, feature + apart, feature - apart))
                value[0] = value[0] * cos + tirx.Select(is_first, -sin, sin) * partner
        return value[0]


def await_staging() -> None:
    device.call("sparsec_copy_commit")
    device.call("sparsec_copy_wait<0>")
    device.barrier()


class Arguments:
    def __init__(self, function: tir.Function, spec: Attention, dtypes: Sequence[str]) -> None:
        self.spec = spec
        self._arrays = [
            device.argument(function, *each) for each in zip(("query", "key", "value"), dtypes[:3], strict=True)
        ]
        self._tables = [
            tuple(device.argument(function, name) for name in ("cos", "sin") if heads.rotated)
            for heads in spec.operands
        ]
        self.packing = [device.argument(function, name, "int64") for name in ("offsets", "rows") if spec.packed]
        self.mask = device.argument(function, "mask") if spec.masked else None
        self._batches, self.queries, self.keys = (narrow(function.integer(n)) for n in ("batches", "queries", "keys"))
        self.mask_shape = [narrow(function.integer("mask_size")) for _ in range(3 * spec.masked)]
        self._rooms = [
            function.integer("room") if heads.layout == "cache" or spec.packed else None for heads in spec.operands
        ]
        self.result = device.argument(function, "result", dtypes[3])

    @contextmanager
    def launch(self, tile: int, threads: int = THREADS) -> Iterator[tuple["Head", Expr, Expr]]:
        """A block for each `tile` queries of a head. Yields the head, the first query and the thread."""
        count, tiles = self.spec.query.count, tir.let(blocks_of(self.queries, tile))
        with device.launch(wide(self._batches) * count * tiles, threads) as (block, thread):
            pair, number = split(block, tiles)
            batch, head = split(pair, count)
            found = Head(self, batch, head, *(self._operand(at, batch, head) for at in range(3)))
            with device.provided(number * tile < found.query.tokens, self.spec.packed):
                yield found, tir.let(number * tile), thread

    def _operand(self, at: int, batch: Expr, query_head: Expr) -> Operand:
        """A packed batch is one sequence, of which each of the original ones is a part."""
        heads, tokens, room = self.spec.operands[at], self.keys if at else self.queries, self._rooms[at]
        head, first_row = split(query_head, self.spec.query.count // heads.count)[0], wide(batch) * tokens
        if self.packing:
            first_row = tir.let(self.packing[0][batch])
            tokens, start = narrow(self.packing[0][batch + 1] - first_row), (wide(head) * room + first_row) * heads.size
        else:
            start = (wide(batch) * heads.count + head) * (tokens if room is None else room) * heads.size
        if heads.layout == "tokens":
            start = first_row * heads.features + heads.start + head * heads.step
        return Operand(heads, self._arrays[at], self._tables[at], tokens, tir.let(first_row), tir.let(start))


@dataclass(frozen=True)
class Head:
    arguments: Arguments
    batch: Expr
    number: Expr
    query: Operand
    key: Operand
    value: Operand

    def score(self, product: Expr, token: Expr, key: Expr) -> Expr:
        """Scaled, capped and masked. Minus infinity beyond the last key."""
        given = self.arguments

        def masked() -> Expr:
            scaled, row = product * real(given.spec.scale), wide(0)
            if cap := given.spec.cap:
                scaled = tirx.tanh(scaled / real(cap)) * real(cap)
            if given.mask is None:
                return scaled
            for at, size in zip((self.batch, self.number, self._padded(token)), given.mask_shape, strict=True):
                row = row * size + tirx.min(at, size - 1)
            return scaled + given.mask[row * given.keys + self._padded(key)]

        return device.guarded(key < self.key.tokens, masked, -inf)

    def store(self, token: Expr, feature: Expr, totals: Sequence[Expr], mass: Expr) -> None:
        """Of consecutive features."""
        query, size = self.query, self.value.heads.size
        is_zero = tirx.Not(mass > real(0)) if self.arguments.spec.zero_nan else self.key.tokens == 0
        with tir.when(tirx.all(token < query.tokens, feature < size)):
            start = ((query.first_row + token) * query.heads.count + self.number) * size
            values = [tirx.Select(is_zero, real(0), total / mass) for total in totals]
            self.arguments.result.store_floats(start + feature, values)

    def _padded(self, token: Expr) -> Expr:
        """Its place in the mask."""
        if not self.arguments.packing:
            return token
        row = self.arguments.packing[1][self.query.first_row + tirx.min(token, self.query.tokens - 1)]
        return narrow(row - wide(self.batch) * self.arguments.keys)


class Softmax:
    """For each of a thread's queries, the largest score so far, and the thread's part of the sum of the weights."""

    def __init__(self, queries: int, lanes: int) -> None:
        self._lanes = lanes  # that share a query
        self._top, self._mass = device.registers(queries), device.zeros(queries)
        for query in range(queries):
            self._top[query] = real(-inf)

    def weigh(self, query: Index, scores: list[Expr]) -> tuple[list[Expr], Expr]:
        """The scores' weights, and the factor by which all earlier ones shrink."""
        top = device.across_lanes(reduce(tirx.max, scores, self._top[query]), self._lanes, tirx.max)
        base = _base(top)
        shrink, weights = device.exp(self._top[query] - base), [device.exp(score - base) for score in scores]
        self._top[query], self._mass[query] = top, sum(weights, self._mass[query] * shrink)
        return weights, shrink

    def shrink_to(self, query: Index, largest: Callable[[Expr], Expr]) -> Expr:
        """The factor that brings the weights to the scale of the `largest` of several threads' scores."""
        return device.exp(self._top[query] - _base(largest(self._top[query])))

    def mass(self, query: Index) -> Expr:
        return device.across_lanes(self._mass[query], self._lanes)


def _base(top: Expr) -> Expr:
    """All keys so far may be masked."""
    return tir.let(tirx.Select(tirx.EQ(top, real(-inf)), real(0), top))
