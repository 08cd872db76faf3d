"""Kernels that walk the middle axis of [outer, length, inner] in order: running sums and sorting."""

import math
import operator
from functools import cache

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from sparsec.schedules import tir
from sparsec.schedules.cpu.default.evaluate import decode, encode, hold, storage_type
from sparsec.schedules.cpu.default.work import spread, unravel
from sparsec.schedules.tir import Expr, Index

Entry = list[Expr]  # int64 words that sort as an element does: its value and then its place, in one word if they fit

_BLOCK, _ROOT, _PLACE_BITS = 64, 0, 32


@cache
def scan(product: bool, exclusive: bool, source: str, dtype: str) -> tirx.PrimFunc:
    with tir.function("scan", (product, exclusive, source, dtype)) as f:
        x = f.pointer("x", storage_type(source))
        outer, length, inner = f.integer("outer"), f.integer("length"), f.integer("inner")
        y = f.pointer("y", storage_type(dtype))
        neutral, combine = tirx.const(int(product), dtype), operator.mul if product else operator.add

        def element(at: Expr) -> Expr:
            return decode(x[at], source).astype(dtype)

        def along_a_row(slab: Expr) -> None:
            """The total stays in a register, so that no step waits for the store before it."""
            total = tir.Register(neutral)
            with tir.loop(slab * length, (slab + 1) * length) as at:
                before = hold(total.get())
                total.set(combine(before, element(at)))
                y[at] = encode(before if exclusive else total.get(), dtype)

        def row_by_row(slab: Expr) -> None:
            with tir.loop(length) as step:
                row = tir.let((slab * length + step) * inner)

                def start() -> None:
                    with tir.loop(row, row + inner) as at:
                        y[at] = encode(neutral if exclusive else element(at), dtype)

                def extend() -> None:
                    with tir.loop(row, row + inner) as at:
                        term = element(at - inner if exclusive else at)
                        y[at] = encode(combine(decode(y[at - inner], dtype), term), dtype)

                tir.either(step > 0, extend, start)

        with spread(outer, outer * length * inner) as slab:
            tir.either(tirx.EQ(inner, tir.index(1)), lambda: along_a_row(slab), lambda: row_by_row(slab))
    return f.built


@cache
def top_k(descending: bool, dtype: str, index_dtype: str) -> tirx.PrimFunc:
    """The first `kept` values in stable order, and their places. NaN counts as the largest value."""
    with tir.function("top_k", (descending, dtype, index_dtype)) as f:
        x = f.pointer("x", storage_type(dtype))
        outer, length, inner, kept = (f.integer(name) for name in ("outer", "length", "inner", "kept"))
        values, places = f.pointer("values", storage_type(dtype)), f.pointer("places", index_dtype)
        with tir.when(length > 1 << _PLACE_BITS):
            tir.fail("an axis of {} entries is too long to sort", length)
        with spread(outer * inner, outer * length * inner * 4) as line:
            slab, column = unravel(line, [outer, inner])
            source = x + tir.let(slab * length * inner + column)
            size = tir.let(tir.smaller(kept, length))

            def element(at: Expr) -> Expr:
                return tir.let(decode(source[at * inner], dtype))

            def entry(at: Expr) -> Entry:
                return _entry(element(at), at, descending)

            heap = _Heap(size, words=1 if _is_narrow(str(decode(x[0], dtype).ty)) else 2)
            with tir.loop(size) as at:
                heap.put(at, entry(at))
            with tir.loop(tir.divide(size, 2)) as back:
                node = tir.let(tir.divide(size, 2) - 1 - back)
                heap.sink(node, size, heap.get(node))
            # Few elements of a long line beat the last of the best so far, so most blocks need only one quick test.
            with tir.loop(size, tirx.Select(size > 0, length, size), _BLOCK) as first:
                end, last = tir.let(tir.smaller(first + _BLOCK, length)), element(_place(heap.get(_ROOT)))
                doubtful, count = tir.scratch(_BLOCK, "int64"), tir.Register(tirx.const(0, "int32"))

                def may_beat(at: Expr) -> Expr:
                    return tirx.Not(element(at) <= last if descending else element(at) >= last).astype("int32")

                with tir.loop(first, end) as at:
                    count.add(may_beat(at))
                with tir.when(count.get() > 0):
                    count.set(tirx.const(0, "int32"))
                    with tir.loop(first, end) as at:
                        doubtful[count.get()] = at
                        count.add(may_beat(at))
                    with tir.loop(tir.let(count.get())) as number:
                        candidate = entry(tir.let(doubtful[number]))
                        with tir.when(_precedes(candidate, heap.get(_ROOT))):
                            heap.sink(_ROOT, size, candidate)
            with tir.loop(size) as back:
                rank, place = tir.let(size - 1 - back), _place(heap.get(_ROOT))
                at = tir.let((slab * kept + rank) * inner + column)
                values[at], places[at] = source[place * inner], place.astype(index_dtype)
                heap.sink(_ROOT, rank, heap.get(rank))
    return f.built


def _is_narrow(dtype: str) -> bool:
    return not dtype.endswith("64")


def _entry(value: Expr, place: Expr, descending: bool) -> Entry:
    dtype = str(value.ty)
    if "float" in dtype:
        word = "int32" if _is_narrow(dtype) else "int64"
        value = tir.let(value.astype("float32") if _is_narrow(dtype) else value)
        size, infinite = (tirx.reinterpret(word, x) for x in (tirx.abs(value), tirx.const(math.inf, str(value.ty))))
        size = tir.let(tirx.min(size, infinite + 1))  # all NaNs are equal, as are the two zeros
        key = tirx.Select(value < 0, tirx.const(0, word) - size, size).astype("int64")
    elif dtype in ("uint32", "uint64"):
        key = (
            value.astype("int64") - (1 << 31) if dtype == "uint32" else value.astype("int64") ^ tirx.min_value("int64")
        )
    else:
        key = value.astype("int64")
    key = tir.let(~key if descending else key)
    return [tir.let((key << _PLACE_BITS) + place)] if _is_narrow(dtype) else [key, place]


def _place(entry: Entry) -> Expr:
    return entry[1] if entry[1:] else tir.let(entry[0] & tir.index((1 << _PLACE_BITS) - 1))


def _precedes(first: Entry, second: Entry) -> Expr:
    less = first[0] < second[0]
    return tirx.Or(less, tirx.And(tirx.EQ(first[0], second[0]), first[1] < second[1])) if first[1:] else less


class _Heap:
    """Entries, with the one that sorts last at the root."""

    def __init__(self, size: Expr, words: int) -> None:
        self._words = [tir.scratch(size + 1, "int64") for _ in range(words)]

    def get(self, node: Index) -> Entry:
        return [tir.let(words[node]) for words in self._words]

    def put(self, node: Index, entry: Entry) -> None:
        for words, word in zip(self._words, entry, strict=True):
            words[node] = word

    def sink(self, start: Index, size: Expr, entry: Entry) -> None:
        """Fill the node's place with this entry, or with later ones from below that make room for it."""
        node, limit = tir.Register(tir.index(start)), tir.Register(size)
        with T.While(node.get() * 2 + 1 < limit.get()):
            left = tir.let(node.get() * 2 + 1)
            child = tir.let(left + tir.index(_precedes(self.get(left), self.get(tir.smaller(left + 1, size - 1)))))
            below = self.get(child)

            def descend() -> None:
                self.put(node.get(), below)
                node.set(child)

            tir.either(_precedes(entry, below), descend, lambda: limit.set(tir.index(0)))
        self.put(node.get(), entry)


def exceeds(first: Expr, second: Expr) -> Expr:
    return tirx.Or(first > second, tirx.And(tirx.Not(tirx.EQ(first, first)), tirx.EQ(second, second)))
