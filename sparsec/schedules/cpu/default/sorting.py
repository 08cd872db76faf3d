"""Sort the middle axis of [outer, length, inner], or find its first few."""

import math
from dataclasses import dataclass

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from sparsec.schedules import tir
from sparsec.schedules.cpu.default.evaluate import decode, storage_type
from sparsec.schedules.cpu.default.work import spread, unravel
from sparsec.schedules.tir import Expr, Index, Pointer

Entry = list[Expr]  # int64 words that sort as an element does: its value and then its place, in one word if they fit

_BLOCK, _ROOT, _PLACE_BITS = 64, 0, 32
_SHORT, _MOST_INSERTED = 128, 16  # a line's length, and how many of it are kept
_DIGIT_BITS = 8
_LARGE_SHARE = 8  # from one kept element in so many, it is faster to sort them all


@tir.kernel("top_k")
def top_k(f: tir.Function, descending: bool, dtype: str, index_dtype: str) -> None:
    """The first `kept` values in stable order, and their places. NaN counts as the largest value."""
    x = f.pointer("x", storage_type(dtype))
    outer, length, inner, kept = f.integers("outer", "length", "inner", "kept")
    values, places = f.pointer("values", storage_type(dtype)), f.pointer("places", index_dtype)
    with tir.when(length > 1 << _PLACE_BITS):
        tir.fail("an axis of {} entries is too long to sort", length)
    with spread(outer * inner, outer * length * inner * 4) as number:
        slab, column = unravel(number, [outer, inner])
        source, first = x + tir.let(slab * length * inner + column), tir.let(slab * kept * inner + column)
        size = tir.let(tir.smaller(kept, length))
        line = _Line(source, values + first, places + first, inner, length, size, dtype, descending)
        tir.either(
            tirx.And(length <= _SHORT, size <= _MOST_INSERTED),
            lambda: _by_insertion(line),
            lambda: tir.either(
                tirx.And(length > _SHORT, size * _LARGE_SHARE >= length),
                lambda: _by_digits(line),
                lambda: _by_heap(line),
            ),
        )


@dataclass(frozen=True)
class _Line:
    source: Pointer
    values: Pointer
    places: Pointer
    stride: Expr  # in all three
    length: Expr
    kept: Expr
    dtype: str
    descending: bool

    @property
    def words(self) -> int:
        return 1 if _is_narrow(self.dtype) else 2

    def element(self, at: Expr) -> Expr:
        return tir.let(decode(self.source[at * self.stride], self.dtype))

    def entry(self, at: Expr) -> Entry:
        return _entry(self.element(at), at, self.descending)

    def give(self, rank: Expr, entry: Entry) -> None:
        at, place = tir.let(rank * self.stride), _place(entry)
        self.values[at], self.places[at] = self.source[place * self.stride], place.astype(str(self.places.buffer.dtype))


def _by_insertion(line: _Line) -> None:
    """Each element is passed down the best so far. No branch depends on the values, so none is mispredicted."""
    best = _Entries(_MOST_INSERTED, line.words)
    with tir.loop(_MOST_INSERTED) as rank:
        best.put(rank, [tirx.max_value("int64")] * line.words)
    with tir.loop(line.length) as at:
        passed = [tir.Register(word) for word in line.entry(at)]
        with tir.loop(line.kept) as rank:
            new, old = [tir.let(word.get()) for word in passed], best.get(rank)
            wins = tir.let(_precedes(new, old))
            for word, pair in zip(passed, zip(old, new, strict=True), strict=True):
                word.set(tirx.Select(wins, *pair))
            best.put(rank, [tirx.Select(wins, *pair) for pair in zip(new, old, strict=True)])
    with tir.loop(line.kept) as rank:
        line.give(rank, best.get(rank))


def _by_digits(line: _Line) -> None:
    """A radix sort between two halves of its room, over only the digits in which the keys' range reaches."""
    entries, counts = _Entries(2 * line.length, line.words), tir.scratch(1 << _DIGIT_BITS, "int64")

    def key_of(entry: Entry) -> Expr:
        return entry[0] if entry[1:] else entry[0] >> _PLACE_BITS

    low, high = tir.Register(tirx.max_value("int64")), tir.Register(tirx.min_value("int64"))
    with tir.loop(line.length) as at:
        entries.put(at, entry := line.entry(at))
        low.set(tirx.min(low.get(), key_of(entry)))
        high.set(tirx.max(high.get(), key_of(entry)))
    lowest, half = tir.let(low.get().astype("uint64")), tir.Register(tir.index(0))
    span = tir.let(high.get().astype("uint64") - lowest)
    with tir.loop(0, 64, _DIGIT_BITS) as shift, tir.when(span >> shift.astype("uint64") > tirx.const(0, "uint64")):
        first = tir.let(half.get())
        half.set(line.length - first)

        def digit_of(entry: Entry) -> Expr:
            above = (key_of(entry).astype("uint64") - lowest) >> shift.astype("uint64")
            return tir.let(above.astype("int64") & tir.index((1 << _DIGIT_BITS) - 1))

        with tir.loop(1 << _DIGIT_BITS) as digit:
            counts[digit] = tir.index(0)
        with tir.loop(line.length) as at:
            digit = digit_of(entries.get(first + at))
            counts[digit] = counts[digit] + 1
        start = tir.Register(half.get())
        with tir.loop(1 << _DIGIT_BITS) as digit:
            start.add(counts[digit])
            counts[digit] = start.get() - counts[digit]
        with tir.loop(line.length) as at:
            digit = digit_of(entry := entries.get(first + at))
            target = tir.Register(counts[digit])
            entries.put(target.get(), entry)
            counts[digit] = target.get() + 1
    with tir.loop(line.kept) as rank:
        line.give(rank, entries.get(half.get() + rank))


def _by_heap(line: _Line) -> None:
    size, length, heap = line.kept, line.length, _Heap(line.kept + 1, line.words)
    with tir.loop(size) as at:
        heap.put(at, line.entry(at))
    with tir.loop(tir.divide(size, 2)) as back:
        node = tir.let(tir.divide(size, 2) - 1 - back)
        heap.sink(node, size, heap.get(node))
    # Few elements of a long line beat the last of the best so far, so most blocks need only one quick test.
    with tir.loop(size, tirx.Select(size > 0, length, size), _BLOCK) as first:
        end, last = tir.let(tir.smaller(first + _BLOCK, length)), line.element(_place(heap.get(_ROOT)))
        doubtful, count = tir.scratch(_BLOCK, "int64"), tir.Register(tirx.const(0, "int32"))

        def may_beat(at: Expr) -> Expr:
            return tirx.Not(line.element(at) <= last if line.descending else line.element(at) >= last).astype("int32")

        with tir.loop(first, end) as at:
            count.add(may_beat(at))
        with tir.when(count.get() > 0):
            count.set(tirx.const(0, "int32"))
            with tir.loop(first, end) as at:
                doubtful[count.get()] = at
                count.add(may_beat(at))
            with tir.loop(tir.let(count.get())) as number:
                candidate = line.entry(tir.let(doubtful[number]))
                with tir.when(_precedes(candidate, heap.get(_ROOT))):
                    heap.sink(_ROOT, size, candidate)
    with tir.loop(size) as back:
        rank = tir.let(size - 1 - back)
        line.give(rank, heap.get(_ROOT))
        heap.sink(_ROOT, rank, heap.get(rank))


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


class _Entries:
    def __init__(self, room: Index, words: int) -> None:
        self._words = [tir.scratch(room, "int64") for _ in range(words)]

    def get(self, at: Index) -> Entry:
        return [tir.let(words[at]) for words in self._words]

    def put(self, at: Index, entry: Entry) -> None:
        for words, word in zip(self._words, entry, strict=True):
            words[at] = word


class _Heap(_Entries):
    """With the entry that sorts last at the root."""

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
