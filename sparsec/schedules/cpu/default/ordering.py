"""Running sums and products along the middle axis of [outer, length, inner]."""

import operator

from tvm import tirx

from sparsec.schedules import tir
from sparsec.schedules.cpu.default.evaluate import decode, encode, hold, storage_type
from sparsec.schedules.cpu.default.work import spread
from sparsec.schedules.tir import Expr


@tir.kernel("scan")
def scan(f: tir.Function, product: bool, exclusive: bool, source: str, dtype: str) -> None:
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
