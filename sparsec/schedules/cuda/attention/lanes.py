"""Attention without tensor cores, for heads that are too large for them.

A block takes 16 queries, four to a warp, through the keys in steps of 32. For the scores a lane is a key, and for the
weighted sum it is every 32nd feature of the value.
"""

from tvm import tirx

from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.attention.head import WARPS, Arguments, Head, Softmax, await_staging
from sparsec.schedules.cuda.device import WARP, Array, blocks_of, split, unrolled
from sparsec.schedules.tir import Expr

_OWN = 4  # queries of a warp
_QUERIES = WARPS * _OWN
_MOST_STAGED = 128  # features of the queries and keys in shared memory at a time


def emit(arguments: Arguments) -> None:
    with arguments.launch(_QUERIES) as (head, first, thread):
        work = _Block(head, first, thread)
        with device.loop(0, head.key.tokens, WARP) as first_key:
            work.weigh(work.scores(first_key), first_key)
            work.add_values(first_key)
        work.finish()


class _Block:
    def __init__(self, head: Head, first: Expr, thread: Expr):
        self._head, self._first, self._thread = head, first, thread
        self._warp, self._lane = split(thread, WARP)
        self._staged = min(blocks_of(head.query.heads.size, 8) * 8, _MOST_STAGED)
        self._pitch = self._staged + 4  # an odd number of 16 bytes keeps the lanes' keys in different banks
        self._queries, self._keys = device.shared(_QUERIES * self._staged), device.shared(WARP * self._pitch)
        self._weights = device.shared(WARPS * WARP * _OWN)
        self._features = blocks_of(head.value.heads.size, WARP)  # of a lane
        self._sums, self._softmax = device.zeros(_OWN * self._features), Softmax(_OWN, WARP)

    def scores(self, first_key: Expr) -> Array:
        scores, head, staged = device.zeros(_OWN), self._head, self._staged
        with device.loop(0, head.query.heads.size, staged) as start:
            device.barrier()
            with tir.when(tirx.any(first_key == 0, tirx.const(head.query.heads.size > staged, "bool"))):
                head.query.stage(self._queries, 0, staged, (self._first, start), (_QUERIES, staged), self._thread)
            head.key.stage(self._keys, 0, self._pitch, (first_key, start), (WARP, staged), self._thread)
            await_staging()
            with device.loop(0, staged, 4) as feature:
                keys = self._keys.load(self._lane * self._pitch + feature, 4)
                with unrolled(_OWN) as own:
                    queries = self._queries.load((self._warp * _OWN + own) * staged + feature, 4)
                    for left, right in zip(queries, keys, strict=True):
                        scores[own] += left * right
        return scores

    def weigh(self, scores: Array, first_key: Expr) -> None:
        with unrolled(_OWN) as own:
            score = self._head.score(scores[own], self._token(own), first_key + self._lane)
            (scores[own],), shrink = self._softmax.weigh(own, [score])
            with unrolled(self._features) as feature:
                self._sums[own * self._features + feature] *= shrink
        self._weights.store(self._thread * _OWN, [scores[own] for own in range(_OWN)])
        device.warp_barrier()

    def add_values(self, first_key: Expr) -> None:
        with device.loop(0, tirx.min(self._head.key.tokens - first_key, WARP)) as key:
            weights = self._weights.load((self._warp * WARP + key) * _OWN, _OWN)
            with unrolled(self._features) as feature:
                value = self._head.value.read(first_key + key, feature * WARP + self._lane)
                for own, weight in enumerate(weights):
                    self._sums[own * self._features + feature] += weight * value

    def finish(self) -> None:
        with unrolled(_OWN) as own:
            mass = self._softmax.mass(own)
            with unrolled(self._features) as feature:
                total = self._sums[own * self._features + feature]
                self._head.store(self._token(own), feature * WARP + self._lane, [total], mass)

    def _token(self, own: Expr) -> Expr:
        return self._first + self._warp * _OWN + own
