"""Attention on the tensor cores.

A warp takes 16 queries through the keys in steps. The values arrive while it works on the scores, and the next keys
while it adds up the values. Lane 4g + t holds the scores of queries g and g + 8 with keys 2t and 2t + 1 of each eight.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from sparsec.schedules import tir
from sparsec.schedules.cuda import device, tf32
from sparsec.schedules.cuda.attention.head import WARPS, Arguments, Head, Softmax, await_staging
from sparsec.schedules.cuda.device import WARP, Array, blocks_of, split, unrolled
from sparsec.schedules.tir import Expr, Index

LARGEST_HEAD = 128  # beyond it, the sums would not fit the registers
WARP_QUERIES = 16
_QUERIES = WARPS * WARP_QUERIES


def emit(arguments: Arguments, kind: type["Block"]) -> None:
    with arguments.launch(_QUERIES) as (head, first, thread):
        work = kind(head, first, thread)
        with device.loop(0, head.key.tokens, kind.keys) as first_key:
            await_staging()
            work.stage_values(first_key)
            scores = work.scores()
            await_staging()
            with tir.when(first_key + kind.keys < head.key.tokens):
                work.stage_keys(first_key + kind.keys)
            work.weigh(scores, first_key)
            work.add_values(scores)
        work.finish()


class Block(ABC):
    dtype: ClassVar[str]  # in shared memory
    keys: ClassVar[int]  # in a step
    step: ClassVar[int]  # features that are read at once
    pad: ClassVar[int]  # values after each row in shared memory, which keep a fragment's lanes in different banks

    def __init__(self, head: Head, first: Expr, thread: Expr):
        self._head, self._first, self._thread = head, first, thread
        self.warp, self.lane = split(thread, WARP)
        self.group, self.member = split(self.lane, 4)
        self.row = tir.let(self.warp * WARP_QUERIES + self.group)
        self.depth, self.width = (
            blocks_of(each.heads.size, self.step) * self.step for each in (head.query, head.value)
        )
        self.keys_at = _QUERIES * (self.depth + self.pad)
        self.values_at = self.keys_at + self.keys * (self.depth + self.pad)
        size = (self.values_at + self.keys * (self.width + self.pad)) * np.dtype(self.dtype).itemsize
        self.memory = device.dynamic_shared(size // 4).viewed(self.dtype)
        self.sums, self._softmax = device.zeros(self.width // 2), Softmax(2, 4)
        with tir.when(head.key.tokens > 0):
            head.query.stage(self.memory, 0, self.depth + self.pad, (first, 0), (_QUERIES, self.depth), thread)
            self.stage_keys(0)

    @abstractmethod
    def scores(self) -> Array: ...

    @abstractmethod
    def add_values(self, weights: Array) -> None: ...

    def stage_keys(self, first: Index) -> None:
        shape = self.keys, self.depth
        self._head.key.stage(self.memory, self.keys_at, self.depth + self.pad, (first, 0), shape, self._thread)

    def stage_values(self, first: Expr) -> None:
        shape = self.keys, self.width
        self._head.value.stage(self.memory, self.values_at, self.width + self.pad, (first, 0), shape, self._thread)

    def weigh(self, scores: Array, first_key: Expr) -> None:
        for half in range(2):
            token = tir.let(self._first + self.row + half * 8)
            keys = {octet * 4 + half * 2 + i: octet * 8 + i for octet in range(self.keys // 8) for i in range(2)}
            masked = [
                self._head.score(scores[at], token, first_key + self.member * 2 + key) for at, key in keys.items()
            ]
            weights, shrink = self._softmax.weigh(half, masked)
            for at, weight in zip(keys, weights, strict=True):
                scores[at] = weight
            with unrolled(self.width // 8) as octet, unrolled(2) as i:
                self.sums[octet * 4 + half * 2 + i] *= shrink

    def finish(self) -> None:
        together = 2 - self._head.value.heads.size % 2
        with unrolled(2) as half:
            mass, token = self._softmax.mass(half), tir.let(self._first + self.row + half * 8)
            with unrolled(self.width // 8) as octet, unrolled(2 // together) as i:
                totals = [self.sums[octet * 4 + half * 2 + i + more] for more in range(together)]
                self._head.store(token, octet * 8 + self.member * 2 + i, totals, mass)


class FloatBlock(Block):
    """With three TF32 products for each fp32 one.

    Operand A has columns t and t + 4 of each eight, so the values are read in that order and no weight leaves its lane.
    """

    dtype, keys, step, pad = "float32", 32, 8, 4

    def scores(self) -> Array:
        scores, pitch, memory = device.zeros(self.keys // 2), self.depth + self.pad, self.memory
        with device.loop(0, self.depth, 8) as feature:
            query = tir.let(self.row * pitch + feature + self.member)
            key = tir.let(self.keys_at + self.group * pitch + feature + self.member)
            a = [memory[query + down * pitch + along] for along in (0, 4) for down in (0, 8)]
            b = tf32.split(self.keys // 4, lambda i: memory[key + (i >> 1) * 8 * pitch + (i & 1) * 4])
            tf32.multiply(scores, 0, tf32.split(4, device.holding(a).__getitem__), b, self.keys // 8)
        return scores

    def add_values(self, weights: Array) -> None:
        """One run takes all the step's keys."""
        pitch, steps = self.width + self.pad, self.keys // 8
        a = tf32.split(steps * 4, lambda i: weights[(i & ~3) + (i & 1) * 2 + (i >> 1 & 1)])
        with unrolled(self.width // 8) as octet:
            value = tir.let(self.values_at + self.member * 2 * pitch + octet * 8 + self.group)
            b = tf32.split(steps * 2, lambda i: self.memory[value + ((i >> 1) * 8 + (i & 1)) * pitch])
            tf32.multiply(self.sums, octet * 4, a, b, 1, steps)
