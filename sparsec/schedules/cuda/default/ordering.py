"""Kernels along the middle axis of [outer, length, inner]: running sums and sorting."""

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from sparsec.schedules import tir
from sparsec.schedules.cpu.default.evaluate import decode, encode, storage_type
from sparsec.schedules.cpu.default.sorting import exceeds
from sparsec.schedules.cpu.default.work import unravel
from sparsec.schedules.cuda import device


@tir.kernel("scan")
def scan(f: tir.Function, product: bool, exclusive: bool, source: str, dtype: str) -> None:
    """A thread for each line, so that the sums round as they do in order."""
    x = f.pointer("x", storage_type(source))
    outer, length, inner = f.integer("outer"), f.integer("length"), f.integer("inner")
    y = f.pointer("y", storage_type(dtype))
    with device.each(outer * inner) as line:
        slab, column = unravel(line, [outer, inner])
        total = tir.Register(encode(tirx.const(int(product), "int32").astype(dtype), dtype))
        with tir.loop(length) as step:
            at, before = tir.let((slab * length + step) * inner + column), tir.let(total.get())
            so_far, term = decode(before, dtype), decode(x[at], source).astype(dtype)
            total.set(encode(so_far * term if product else so_far + term, dtype))
            y[at] = before if exclusive else total.get()


@tir.kernel("top_k")
def top_k(f: tir.Function, descending: bool, dtype: str, index_dtype: str) -> None:
    """Each element counts those that sort before it, and gives up once they are `kept`."""
    x = f.pointer("x", storage_type(dtype))
    outer, length, inner, kept = f.integers("outer", "length", "inner", "kept")
    values, places = f.pointer("values", storage_type(dtype)), f.pointer("places", index_dtype)
    with device.each(outer * length * inner) as element:
        slab, place, column = unravel(element, [outer, length, inner])
        own, rank, step = tir.let(decode(x[element], dtype)), tir.Register(tir.index(0)), tir.Register(tir.index(0))
        with T.While(tirx.And(step.get() < length, rank.get() < kept)):
            other = tir.let(decode(x[(slab * length + step.get()) * inner + column], dtype))
            high, low = (other, own) if descending else (own, other)
            tied_and_earlier = tirx.And(tirx.Not(exceeds(low, high)), step.get() < place)
            rank.add(tirx.Or(exceeds(high, low), tied_and_earlier).astype("int64"))
            step.add(1)
        with tir.when(rank.get() < kept):
            at = tir.let((slab * kept + rank.get()) * inner + column)
            values[at], places[at] = x[element], tir.index(place).astype(index_dtype)
