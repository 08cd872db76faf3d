"""Vectors that may cross the edge of an image. Padding is never stored: it is the lanes that a mask leaves out."""

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from sparsec.schedules.tir import Expr, Index, Pointer, either, index, lanes_of, let, splat


def within(position: Index, size: Index) -> Expr:
    """0 <= position < size, in one comparison."""
    return index(position).astype("uint64") < index(size).astype("uint64")


def lanes_within(first: Index, size: Index, lanes: int, step: int = 1) -> Expr:
    """`within` for first, first + step and so on. The answer is kept in sign bits, which AVX reads as a mask."""
    ramp = tirx.Ramp(index(first).astype("int32"), tirx.const(step, "int32"), lanes)
    signs = let((ramp - splat(index(size).astype("int32"), lanes)) & ~ramp)
    return signs < splat(0, lanes, "int32")


def masked_load(source: Pointer, mask: Expr, padding: float = 0.0) -> Expr:
    """Lanes that the mask leaves out hold the padding, and their memory is not touched."""
    lanes = lanes_of(mask)
    return tirx.call_llvm_intrin(f"float32x{lanes}", "llvm.masked.load", source.address, mask, splat(padding, lanes))


def store_before(target: Pointer, value: Expr, room: Expr) -> None:
    """Store the first `room` lanes at most. Whole vectors avoid the masked store, which is slow on AMD."""
    lanes, value = lanes_of(value), let(value)

    def whole() -> None:
        target[0] = value

    def part() -> None:
        T.evaluate(
            tirx.call_llvm_intrin("void", "llvm.masked.store", value, target.address, lanes_within(0, room, lanes))
        )

    either(room >= lanes, whole, part)


def clamped_start(start: Expr, extent: int, size: Expr) -> Expr:
    """The last piece of an axis moves back to end at the edge, so that it needs no code for a remainder."""
    return let(tirx.max(tirx.min(start, size - extent), index(0)))
