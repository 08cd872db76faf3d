"""What both attention kernels do alike: find a block's head, read it, mask its scores and store its result."""

from collections.abc import Iterator, Sequence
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
    batch: Expr
    head: Expr

    def read(self, token: Expr, feature: Expr) -> Expr:
        """Zero beyond the last token and the last feature."""
        return device.guarded(self._holds(token, feature), lambda: self._rotated(token, feature))

    def stage(
        self, into: Array, at: int, pitch: int, corner: tuple[Index, Index], shape: tuple[int, int], thread: Expr
    ) -> None:
        """Copy (tokens, features) to shared memory, in that array's type. `await_staging` must follow."""
        heads, width = self.heads, 16 // np.dtype(into.dtype).itemsize
        offsets = (heads.features, heads.start, heads.step) if heads.layout == "tokens" else ()
        if heads.rotated or any(size % width for size in (heads.size, *offsets)):
            with device.loop(thread, shape[0] * shape[1], THREADS) as item:
                token, feature = split(item, shape[1])
                into.store_floats(at + token * pitch + feature, [self.read(corner[0] + token, corner[1] + feature)])
            return
        with device.loop(thread, shape[0] * shape[1] // width, THREADS) as item:
            token, chunk = split(item, shape[1] // width)
            present = tir.let(self._holds(corner[0] + token, corner[1] + chunk * width))
            source = tirx.Select(present, self._start(corner[0] + token) + (corner[1] + chunk * width), wide(0))
            to = tir.let(at + token * pitch + chunk * width)
            if into.dtype == self.array.dtype:
                size = tirx.Select(present, 16, 0)
                device.call("sparsec_copy", into.shared_address(to), self.array.address(source), size)
            else:
                into.store_floats(
                    to, [tirx.Select(present, each, real(0)) for each in self.array.floats(source, width)]
                )

    def _holds(self, token: Expr, feature: Expr) -> Expr:
        return tirx.all(token < self.tokens, feature < self.heads.size)

    def _start(self, token: Expr) -> Expr:
        heads = self.heads
        if heads.layout == "tokens":
            row = wide(self.batch) * self.tokens + token
            return tir.let(row * heads.features + heads.start + self.head * heads.step)
        return tir.let(((wide(self.batch) * heads.count + self.head) * self.tokens + token) * heads.size)

    def _rotated(self, token: Expr, feature: Expr) -> Expr:
        heads, row, start = self.heads, wide(self.batch) * self.tokens + token, self._start(token)
        if not heads.rotated:
            return self.array.floats(start + feature)[0]
        (cos, sin), half = (table[row * heads.size + feature] for table in self.tables), heads.size // 2
        (partner,) = self.array.floats(start + tirx.Select(feature < half, feature + half, feature - half))
        return self.array.floats(start + feature)[0] * cos + tirx.Select(feature < half, -sin, sin) * partner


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
        self.mask = device.argument(function, "mask") if spec.masked else None
        self._batches, self.queries, self._keys = (narrow(function.integer(n)) for n in ("batches", "queries", "keys"))
        self.mask_shape = [narrow(function.integer("mask_size")) for _ in range(3 * spec.masked)]
        self.result = device.argument(function, "result", dtypes[3])

    @contextmanager
    def launch(self, tile: int) -> Iterator[tuple["Head", Expr, Expr]]:
        """A block for each `tile` queries of a head. Yields the head, the first query and the thread."""
        count, tiles = self.spec.query.count, tir.let(blocks_of(self.queries, tile))
        lengths = (self.queries, self._keys, self._keys)
        with device.launch(wide(self._batches) * count * tiles, THREADS) as (block, thread):
            pair, number = split(block, tiles)
            batch, head = split(pair, count)
            operands = (
                Operand(heads, array, own, tokens, batch, split(head, count // heads.count)[0])
                for heads, array, own, tokens in zip(
                    self.spec.operands, self._arrays, self._tables, lengths, strict=True
                )
            )
            yield Head(self, *operands), tir.let(number * tile), thread


@dataclass(frozen=True)
class Head:
    arguments: Arguments
    query: Operand
    key: Operand
    value: Operand

    def score(self, product: Expr, token: Expr, key: Expr) -> Expr:
        """Scaled and masked. Minus infinity beyond the last key."""
        given = self.arguments

        def masked() -> Expr:
            scaled, row = product * real(given.spec.scale), wide(0)
            if given.mask is None:
                return scaled
            for at, size in zip((self.query.batch, self.query.head, token), given.mask_shape, strict=True):
                row = row * size + tirx.min(at, size - 1)
            return scaled + given.mask[row * self.key.tokens + key]

        return device.guarded(key < self.key.tokens, masked, -inf)

    def store(self, token: Expr, feature: Expr, totals: Sequence[Expr], mass: Expr) -> None:
        """Of consecutive features."""
        query, size = self.query, self.value.heads.size
        is_zero = tirx.Not(mass > real(0)) if self.arguments.spec.zero_nan else self.key.tokens == 0
        with tir.when(tirx.all(token < query.tokens, feature < size)):
            start = ((wide(query.batch) * query.tokens + token) * query.heads.count + query.head) * size
            values = [tirx.Select(is_zero, real(0), total / mass) for total in totals]
            self.arguments.result.store_floats(start + feature, values)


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
        base = tir.let(tirx.Select(tirx.EQ(top, real(-inf)), real(0), top))  # all keys so far may be masked
        shrink, weights = device.exp(self._top[query] - base), [device.exp(score - base) for score in scores]
        self._top[query], self._mass[query] = top, sum(weights, self._mass[query] * shrink)
        return weights, shrink

    def mass(self, query: Index) -> Expr:
        return device.across_lanes(self._mass[query], self._lanes)
