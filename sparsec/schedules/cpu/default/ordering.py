"""Kernels that walk the middle axis of [outer, length, inner] in order: running sums and sorting."""

from functools import cache

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from sparsec.schedules import tir
from sparsec.schedules.cpu.default.evaluate import decode, encode, storage_type
from sparsec.schedules.cpu.default.work import spread, unravel
from sparsec.schedules.tir import Expr, Pointer


@cache
def scan(product: bool, exclusive: bool, source: str, dtype: str) -> tirx.PrimFunc:
    with tir.function("scan", (product, exclusive, source, dtype)) as f:
        x = f.pointer("x", storage_type(source))
        outer, length, inner = f.integer("outer"), f.integer("length"), f.integer("inner")
        y = f.pointer("y", storage_type(dtype))
        with spread(outer, outer * length * inner) as slab, tir.loop(length) as step:
            row = tir.let((slab * length + step) * inner)

            def element(at: Expr) -> Expr:
                return decode(x[at], source).astype(dtype)

            def start() -> None:
                with tir.loop(row, row + inner) as at:
                    y[at] = encode(tirx.const(int(product), dtype) if exclusive else element(at), dtype)

            def extend() -> None:
                with tir.loop(row, row + inner) as at:
                    total, term = decode(y[at - inner], dtype), element(at - inner if exclusive else at)
                    y[at] = encode(total * term if product else total + term, dtype)

            tir.either(step > 0, extend, start)
    return f.built


@cache
def top_k(descending: bool, dtype: str, index_dtype: str) -> tirx.PrimFunc:
    """The first `kept` values in stable order, and their places. NaN counts as the largest value."""
    with tir.function("top_k", (descending, dtype, index_dtype)) as f:
        x = f.pointer("x", storage_type(dtype))
        outer, length, inner, kept = (f.integer(name) for name in ("outer", "length", "inner", "kept"))
        values, places = f.pointer("values", storage_type(dtype)), f.pointer("places", index_dtype)
        with spread(outer * inner, outer * length * inner * 4) as line:
            slab, column = unravel(line, [outer, inner])
            source = x + tir.let(slab * length * inner + column)
            heap = _Heap(tir.scratch(length + 1, "int64"), source, inner, dtype, descending)
            with tir.loop(length) as at:
                heap.places[at] = at
            with tir.loop(tir.divide(length, 2)) as back:
                heap.sink(tir.divide(length, 2) - 1 - back, length)
            with tir.loop(tir.smaller(kept, length)) as rank:
                at, best = tir.let((slab * kept + rank) * inner + column), tir.let(heap.places[0])
                values[at], places[at] = source[best * inner], best.astype(index_dtype)
                heap.places[0] = heap.places[length - 1 - rank]
                heap.sink(tir.index(0), tir.let(length - 1 - rank))
    return f.built


class _Heap:
    """Places along a line, with the one that sorts first at the root."""

    def __init__(self, places: Pointer, line: Pointer, stride: Expr, dtype: str, descending: bool) -> None:
        self.places, self._line, self._stride, self._dtype, self._descending = places, line, stride, dtype, descending

    def sink(self, start: Expr, size: Expr) -> None:
        node = tir.Register(start)
        with T.While(node.get() * 2 + 1 < size):
            parent, left = tir.let(node.get()), tir.let(node.get() * 2 + 1)
            right = tir.let(tir.smaller(left + 1, size - 1))
            child = tir.let(tirx.Select(self._precedes(right, left), right, left))

            def swap() -> None:
                above = tir.let(self.places[parent])
                self.places[parent] = self.places[child]
                self.places[child] = above
                node.set(child)

            tir.either(self._precedes(child, parent), swap, lambda: node.set(size))

    def _precedes(self, first: Expr, second: Expr) -> Expr:
        places = [tir.let(self.places[node]) for node in (first, second)]
        a, b = (tir.let(decode(self._line[place * self._stride], self._dtype)) for place in places)
        high, low = (a, b) if self._descending else (b, a)
        return tirx.Or(exceeds(high, low), tirx.And(tirx.Not(exceeds(low, high)), places[0] < places[1]))


def exceeds(first: Expr, second: Expr) -> Expr:
    return tirx.Or(first > second, tirx.And(tirx.Not(tirx.EQ(first, first)), tirx.EQ(second, second)))
