"""Attention on the tensor cores, with three TF32 products for each fp32 one.

A warp takes 16 queries through the keys in steps of 32. The values arrive while it works on the scores, and the next
keys while it adds up the values. Lane 4g + t holds the scores of queries g and g + 8 with keys 2t and 2t + 1 of each
eight. Operand A has columns t and t + 4 there, so the values are read in that order and no weight leaves its lane.
"""

from collections.abc import Callable, Sequence

from sparsec.schedules import tir
from sparsec.schedules.cuda import device, tf32
from sparsec.schedules.cuda.attention.head import WARPS, Arguments, Head, Softmax, await_staging
from sparsec.schedules.cuda.device import WARP, Array, blocks_of, split, unrolled
from sparsec.schedules.tir import Expr, Index

LARGEST_HEAD = 128  # beyond it, the sums would not fit the registers
WARP_QUERIES = 16
_QUERIES, _KEYS = WARPS * WARP_QUERIES, 32
_OCTETS = _KEYS // 8
_PAD = 4  # words after each row in shared memory, which keep a fragment's lanes in different banks


def emit(arguments: Arguments) -> None:
    with arguments.launch(_QUERIES) as (head, first, thread):
        work = _Block(head, first, thread)
        with device.loop(0, head.key.tokens, _KEYS) as first_key:
            await_staging()
            work.stage_values(first_key)
            scores = work.scores()
            await_staging()
            with tir.when(first_key + _KEYS < head.key.tokens):
                work.stage_keys(first_key + _KEYS)
            work.weigh(scores, first_key)
            work.add_values(scores)
        work.finish()


class _Block:
    def __init__(self, head: Head, first: Expr, thread: Expr):
        self._head, self._first, self._thread = head, first, thread
        warp, lane = split(thread, WARP)
        self._group, self._member = split(lane, 4)
        self._row = tir.let(warp * WARP_QUERIES + self._group)
        self._depth, self._width = (blocks_of(each.heads.size, 8) * 8 for each in (head.query, head.value))
        self._keys_at = _QUERIES * (self._depth + _PAD)
        self._values_at = self._keys_at + _KEYS * (self._depth + _PAD)
        self._memory = device.dynamic_shared(self._values_at + _KEYS * (self._width + _PAD)).viewed("float32")
        self._sums, self._softmax = device.zeros(self._width // 2), Softmax(2, 4)
        with tir.when(head.key.tokens > 0):
            head.query.stage(self._memory, 0, self._depth + _PAD, (first, 0), (_QUERIES, self._depth), thread)
            self.stage_keys(0)

    def stage_keys(self, first: Index) -> None:
        shape = _KEYS, self._depth
        self._head.key.stage(self._memory, self._keys_at, self._depth + _PAD, (first, 0), shape, self._thread)

    def stage_values(self, first: Expr) -> None:
        shape = _KEYS, self._width
        self._head.value.stage(self._memory, self._values_at, self._width + _PAD, (first, 0), shape, self._thread)

    def scores(self) -> Array:
        scores, pitch, memory = device.zeros(_OCTETS * 4), self._depth + _PAD, self._memory
        with device.loop(0, self._depth, 8) as feature:
            query = tir.let(self._row * pitch + feature + self._member)
            key = tir.let(self._keys_at + self._group * pitch + feature + self._member)
            a = [memory[query + down * pitch + along] for along in (0, 4) for down in (0, 8)]
            _multiply(scores, a, _OCTETS, lambda i: memory[key + (i >> 1) * 8 * pitch + (i & 1) * 4])
        return scores

    def weigh(self, scores: Array, first_key: Expr) -> None:
        for half in range(2):
            token = tir.let(self._first + self._row + half * 8)
            keys = {octet * 4 + half * 2 + i: octet * 8 + i for octet in range(_OCTETS) for i in range(2)}
            masked = [
                self._head.score(scores[at], token, first_key + self._member * 2 + key) for at, key in keys.items()
            ]
            weights, shrink = self._softmax.weigh(half, masked)
            for at, weight in zip(keys, weights, strict=True):
                scores[at] = weight
            with unrolled(self._width // 8) as octet, unrolled(2) as i:
                self._sums[octet * 4 + half * 2 + i] *= shrink

    def add_values(self, weights: Array) -> None:
        pitch = self._width + _PAD
        with unrolled(_OCTETS) as octet:
            value = tir.let(self._values_at + (octet * 8 + self._member * 2) * pitch + self._group)
            a = [weights[octet * 4 + i] for i in (0, 2, 1, 3)]
            _multiply(self._sums, a, self._width // 8, lambda i: self._memory[value + (i & 1) * pitch + (i >> 1) * 8])

    def finish(self) -> None:
        with unrolled(2) as half:
            mass, token = self._softmax.mass(half), tir.let(self._first + self._row + half * 8)
            with unrolled(self._width // 8) as octet, unrolled(2) as i:
                self._head.store(token, octet * 8 + self._member * 2 + i, self._sums[octet * 4 + half * 2 + i], mass)


def _multiply(sums: Array, a: Sequence[Expr], octets: int, b: Callable[[Expr], Expr]) -> None:
    """`b` gives the registers of operand B, two for each octet."""
    left = device.registers(4)
    for i, value in enumerate(a):
        left[i] = value
    tf32.multiply(sums, 0, tf32.split(4, lambda i: left[i]), tf32.split(2 * octets, b), octets)
