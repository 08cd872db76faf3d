"""Attention as one kernel that never stores its scores, in the manner of FlashAttention (Dao et al., 2022), in fp32.

A block takes 16 queries of one head, four to a warp, through the keys in steps of 32. For the scores a lane is a key,
and for the weighted sum it is every 32nd feature of the value. The softmax is rescaled as its maximum grows.
"""

from dataclasses import dataclass
from functools import cache
from math import inf

from tvm import tirx

from sparsec.ops.attention import Attention, Heads
from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.device import WARP, Array, blocks_of, narrow, real, split, unrolled, wide
from sparsec.schedules.tir import Expr

_WARPS, _OWN = 4, 4  # queries of a warp
_THREADS, _QUERIES = _WARPS * WARP, _WARPS * _OWN
_MOST_STAGED = 128  # features of the queries and keys in shared memory at a time


@dataclass(frozen=True)
class _Operand:
    """One head of a query, key or value."""

    heads: Heads
    array: Array
    tables: tuple[Array, ...]
    tokens: Expr
    batch: Expr
    head: Expr

    def read(self, token: Expr, feature: Expr) -> Expr:
        """Zero beyond the last token and the last feature."""
        inside = tirx.all(token < self.tokens, feature < self.heads.size)
        return device.guarded(inside, lambda: self._rotated(token, feature))

    def _rotated(self, token: Expr, feature: Expr) -> Expr:
        heads, row = self.heads, wide(self.batch) * self.tokens + token
        if heads.layout == "tokens":
            start = tir.let(row * heads.features + heads.start + self.head * heads.step)
        else:
            start = tir.let(((wide(self.batch) * heads.count + self.head) * self.tokens + token) * heads.size)
        if not heads.rotated:
            return self.array[start + feature]
        (cos, sin), half = (table[row * heads.size + feature] for table in self.tables), heads.size // 2
        partner = self.array[start + tirx.Select(feature < half, feature + half, feature - half)]
        return self.array[start + feature] * cos + tirx.Select(feature < half, -sin, sin) * partner

    def stage(self, into: Array, pitch: int, corner: tuple[Expr, Expr], shape: tuple[int, int], thread: Expr) -> None:
        with device.loop(thread, shape[0] * shape[1], _THREADS) as item:
            token, feature = split(item, shape[1])
            into[token * pitch + feature] = self.read(corner[0] + token, corner[1] + feature)


@cache
def attention_function(spec: Attention) -> tirx.PrimFunc:
    """f(the operator's arguments, batch, queries, keys, the mask's first three sizes if there is one, result)."""
    with tir.function("attention", (spec, "cuda")) as f:
        arrays = [device.argument(f, name) for name in ("query", "key", "value")]
        tables = [tuple(device.argument(f, n) for n in ("cos", "sin") if heads.rotated) for heads in spec.operands]
        mask = device.argument(f, "mask") if spec.masked else None
        batches, queries, keys = (narrow(f.integer(name)) for name in ("batches", "queries", "keys"))
        mask_shape = [narrow(f.integer("mask_size")) for _ in range(3 * spec.masked)]
        result = device.argument(f, "result")
        tiles = tir.let(blocks_of(queries, _QUERIES))
        with device.launch(wide(batches) * spec.query.count * tiles, _THREADS) as (block, thread):
            pair, tile = split(block, tiles)
            batch, head = split(pair, spec.query.count)
            query, key, value = (
                _Operand(heads, array, own, tokens, batch, split(head, spec.query.count // heads.count)[0])
                for heads, array, own, tokens in zip(spec.operands, arrays, tables, (queries, keys, keys), strict=True)
            )
            work = _Block(spec, query, key, value, tir.let(tile * _QUERIES), thread)
            with device.loop(0, keys, WARP) as first_key:
                scores = work.scores(first_key)
                work.weigh(scores, first_key, mask, mask_shape)
                work.add_values(first_key)
            work.finish(result)
    return f.built


class _Block:
    def __init__(self, spec: Attention, query: _Operand, key: _Operand, value: _Operand, first: Expr, thread: Expr):
        self._spec, self._query, self._key, self._value = spec, query, key, value
        self._first, self._thread = first, thread
        self._warp, self._lane = split(thread, WARP)
        self._staged = min(blocks_of(spec.query.size, 8) * 8, _MOST_STAGED)
        self._pitch = self._staged + 4  # an odd number of 16 bytes keeps the lanes' keys in different banks
        self._queries, self._keys = device.shared(_QUERIES * self._staged), device.shared(WARP * self._pitch)
        self._weights = device.shared(_WARPS * WARP * _OWN)
        self._features = blocks_of(spec.value.size, WARP)  # of a lane
        self._sums, self._mass = device.zeros(_OWN * self._features), device.zeros(_OWN)
        self._top = device.registers(_OWN)
        with unrolled(_OWN) as own:
            self._top[own] = real(-inf)

    def scores(self, first_key: Expr) -> Array:
        scores, size, staged = device.zeros(_OWN), self._spec.query.size, self._staged
        with device.loop(0, size, staged) as start:
            device.barrier()
            with tir.when(tirx.any(first_key == 0, tirx.const(size > staged, "bool"))):
                self._query.stage(self._queries, staged, (self._first, start), (_QUERIES, staged), self._thread)
            self._key.stage(self._keys, self._pitch, (first_key, start), (WARP, staged), self._thread)
            device.barrier()
            with device.loop(0, staged, 4) as feature:
                keys = self._keys.load(self._lane * self._pitch + feature, 4)
                with unrolled(_OWN) as own:
                    queries = self._queries.load((self._warp * _OWN + own) * staged + feature, 4)
                    for left, right in zip(queries, keys, strict=True):
                        scores[own] += left * right
        return scores

    def weigh(self, scores: Array, first_key: Expr, mask: Array | None, mask_shape: list[Expr]) -> None:
        key, query = tir.let(first_key + self._lane), self._query
        with unrolled(_OWN) as own:

            def score() -> Expr:
                scaled, row = scores[own] * real(self._spec.scale), wide(0)
                if mask is None:
                    return scaled
                for at, size in zip((query.batch, query.head, self._token(own)), mask_shape, strict=True):
                    row = row * size + tirx.min(at, size - 1)
                return scaled + mask[row * self._key.tokens + key]

            value = device.guarded(key < self._key.tokens, score, -inf)
            top = tir.let(tirx.max(self._top[own], device.across_lanes(value, WARP, tirx.max)))
            base = tir.let(tirx.Select(tirx.EQ(top, real(-inf)), real(0), top))  # all keys so far may be masked
            shrink, scores[own] = device.exp(self._top[own] - base), device.exp(value - base)
            self._top[own], self._mass[own] = top, self._mass[own] * shrink + scores[own]
            with unrolled(self._features) as feature:
                self._sums[own * self._features + feature] *= shrink
        self._weights.store(self._thread * _OWN, [scores[own] for own in range(_OWN)])
        device.warp_barrier()

    def add_values(self, first_key: Expr) -> None:
        with device.loop(0, tirx.min(self._key.tokens - first_key, WARP)) as key:
            weights = self._weights.load((self._warp * WARP + key) * _OWN, _OWN)
            with unrolled(self._features) as feature:
                value = self._value.read(first_key + key, feature * WARP + self._lane)
                for own, weight in enumerate(weights):
                    self._sums[own * self._features + feature] += weight * value

    def finish(self, result: Array) -> None:
        query, size = self._query, self._spec.value.size
        with unrolled(_OWN) as own:
            mass, token = device.across_lanes(self._mass[own], WARP), self._token(own)
            is_zero = tirx.Not(mass > real(0)) if self._spec.zero_nan else self._key.tokens == 0
            start = tir.let(((wide(query.batch) * query.tokens + token) * query.heads.count + query.head) * size)
            with unrolled(self._features) as feature:
                with tir.when(tirx.all(token < query.tokens, feature * WARP + self._lane < size)):
                    value = self._sums[own * self._features + feature] / mass
                    result[start + feature * WARP + self._lane] = tirx.Select(is_zero, real(0), value)

    def _token(self, own: Expr) -> Expr:
        return self._first + self._warp * _OWN + own
