"""The one integer instruction that the kernels need, in each instruction set's form.

In every 32-bit lane: sum += the four bytes of an activation word times the four signed bytes of a weight word.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from tvm import tirx

from sparsec.hardware import Cpu
from sparsec.schedules.tir import Expr, Register, lanes_of, let


@dataclass(frozen=True)
class Dot:
    name: str
    lanes: int
    signed: bool  # activations are stored as int8, not uint8
    saturating: bool  # pairs of products are first added in 16 bits, so the weights must be packed to fit
    spare: int = 1  # vector registers that it needs besides those of its activations and sums

    def accumulate(self, sums: Expr, activations: Expr, weights: Expr) -> Expr:
        """All three are int32 vectors."""
        return _FORMS[self.name](self, sums, activations, weights)


class SmallSum:
    """A sum of dot products that is known to fit 16 bits, so that an instruction set without the dot widens it once."""

    def __init__(self, dot: Dot) -> None:
        self._dot = dot
        self._sum = Register(
            as_type(tirx.Broadcast(tirx.const(0, "int32"), dot.lanes), "int16" if dot.saturating else "int32")
        )

    def add(self, small: Expr, signed: Expr) -> None:
        """Both are int32 vectors. The bytes of the first are from 0 to 127."""
        dot = self._dot
        if dot.saturating:
            operands = as_type(small, "int8"), as_type(signed, "int8")
            self._sum.add(_intrinsic("int16", 2 * dot.lanes, _PMADD[dot.lanes][1], *operands))
        else:
            self._sum.set(dot.accumulate(self._sum.get(), small, signed))

    def total(self, factor: int) -> Expr:
        lanes = self._dot.lanes
        if not self._dot.saturating:
            return self._sum.get() * tirx.Broadcast(tirx.const(factor, "int32"), lanes)
        factors = tirx.Broadcast(tirx.const(factor, "int16"), 2 * lanes)
        return _intrinsic("int32", lanes, _PMADD[lanes][2], self._sum.get(), factors)


def dot_for(cpu: Cpu) -> Dot:
    if {"avx512_vnni", "avx_vnni"} & set(cpu.features):
        return Dot("vnni", cpu.lanes, False, False)
    if "asimddp" in cpu.features:
        return Dot("sdot", cpu.lanes, True, False)
    if "asimd" in cpu.features:
        return Dot("smull", cpu.lanes, True, False, 18)
    if _PMADD[cpu.lanes][0] in cpu.features:
        return Dot("pmadd", cpu.lanes, False, True, 3)
    return Dot("portable", cpu.lanes, False, False)


def as_type(value: Expr, dtype: str) -> Expr:
    """The same bits, as a vector of another element type."""
    bits = _bits(str(value.ty).partition("x")[0]) * lanes_of(value)
    return tirx.reinterpret(f"{dtype}x{bits // _bits(dtype)}", value)


def shuffle(vectors: Sequence[Expr], picks: Sequence[int]) -> Expr:
    """Lanes of the vectors laid end to end."""
    return tirx.Shuffle(list(vectors), [tirx.const(pick, "int32") for pick in picks])


def joined(first: Expr, second: Expr) -> Expr:
    return shuffle([first, second], range(2 * lanes_of(first)))


def across(vector: Expr, combine: Callable[[Expr, Expr], Expr], left: int = 1) -> Expr:
    """Combine a vector's halves until so many lanes are left."""
    while (lanes := lanes_of(vector) // 2) >= left:
        vector = let(vector)
        vector = combine(*(tirx.Shuffle([vector], list(range(start, start + lanes))) for start in (0, lanes)))
    return let(vector)


def interleave(planes: Sequence[Expr], dtype: str = "int8") -> list[Expr]:
    """From one, two or four vectors of one input's values each, as many vectors of words.

    It works within 16 bytes, as the instructions do: of four vectors, vector v has bytes 4v to 4v + 3 of every 16.
    """
    if len(planes) == 1:
        return list(planes)
    half = len(planes) // 2
    pairs = zip(interleave(planes[:half], dtype), interleave(planes[half:], dtype), strict=True)
    part = f"int{half * _bits(dtype)}"
    return [as_type(words, "int32") for low, high in pairs for words in _unpack(let(low), let(high), part)]


def byte_pairs(unsigned: Expr, signed: Expr) -> Expr:
    """pmaddubsw on int32 vectors: in each 16 bits, the saturated sum of two products of bytes."""
    lanes = lanes_of(signed)
    return _intrinsic("int16", 2 * lanes, _PMADD[lanes][1], as_type(unsigned, "int8"), as_type(signed, "int8"))


def half_pairs(first: Expr, second: Expr) -> Expr:
    """pmaddwd: in each 32 bits, the sum of two products of int16."""
    first, second = as_type(first, "int16"), as_type(second, "int16")
    return _intrinsic("int32", lanes_of(first) // 2, _PMADD[lanes_of(first) // 2][2], first, second)


def rounded_products(first: Expr, second: Expr, cpu: Cpu) -> Expr:
    """Of int16: (first * second + 2**14) >> 15."""
    first, second, count = as_type(first, "int16"), as_type(second, "int16"), 2 * cpu.lanes
    if "asimd" in cpu.features:
        return _intrinsic("int16", count, "aarch64.neon.sqrdmulh", first, second)
    if _PMADD[cpu.lanes][0] in cpu.features:
        return _intrinsic("int16", count, _PMADD[cpu.lanes][3], first, second)
    half, bits = (tirx.Broadcast(tirx.const(value, "int32"), count) for value in (1 << 14, 15))
    return ((first.astype(f"int32x{count}") * second.astype(f"int32x{count}") + half) >> bits).astype(f"int16x{count}")


def _unpack(first: Expr, second: Expr, dtype: str) -> list[Expr]:
    """x86's punpckl and punpckh, which are NEON's zip1 and zip2."""
    pair = [as_type(first, dtype), as_type(second, dtype)]
    count, half = lanes_of(pair[0]), 64 // _bits(dtype)

    def picks(start: int) -> list[int]:
        return [part + at + side for part in range(start, count, 2 * half) for at in range(half) for side in (0, count)]

    return [let(shuffle(pair, picks(start))) for start in (0, half)]


def _bits(dtype: str) -> int:
    return int(dtype.lstrip("abcdefghijklmnopqrstuvwxyz"))


def _intrinsic(dtype: str, lanes: int, name: str, *arguments: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(f"{dtype}x{lanes}", f"llvm.{name}", *arguments)


def _vnni(dot: Dot, sums: Expr, activations: Expr, weights: Expr) -> Expr:
    operands = as_type(activations, "int8"), as_type(weights, "int8")
    return _intrinsic("int32", dot.lanes, f"x86.avx512.vpdpbusd.{32 * dot.lanes}", sums, *operands)


_PMADD = {  # by lanes: the feature, then pmaddubsw, pmaddwd and pmulhrsw
    4: ("ssse3", "x86.ssse3.pmadd.ub.sw.128", "x86.sse2.pmadd.wd", "x86.ssse3.pmul.hr.sw.128"),
    8: ("avx2", "x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd", "x86.avx2.pmul.hr.sw"),
    16: ("avx512bw", "x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512", "x86.avx512.pmul.hr.sw.512"),
}


def _pmadd(dot: Dot, sums: Expr, activations: Expr, weights: Expr) -> Expr:
    return sums + half_pairs(byte_pairs(activations, weights), tirx.Broadcast(tirx.const(1, "int16"), 2 * dot.lanes))


def _sdot(dot: Dot, sums: Expr, activations: Expr, weights: Expr) -> Expr:
    operands = as_type(activations, "int8"), as_type(weights, "int8")
    return _intrinsic("int32", dot.lanes, "aarch64.neon.sdot", sums, *operands)


def _smull(dot: Dot, sums: Expr, activations: Expr, weights: Expr) -> Expr:
    wide = f"int16x{4 * dot.lanes}"
    products = let(as_type(activations, "int8").astype(wide) * as_type(weights, "int8").astype(wide))
    halves = (shuffle([products], range(start, start + 8)) for start in (0, 8))
    pairs = [_intrinsic("int32", dot.lanes, "aarch64.neon.saddlp", half) for half in halves]
    return sums + _intrinsic("int32", dot.lanes, "aarch64.neon.addp", *pairs)


def _portable(dot: Dot, sums: Expr, activations: Expr, weights: Expr) -> Expr:
    def byte(words: Expr, place: int, dtype: str) -> Expr:
        up, down = (tirx.Broadcast(tirx.const(bits, dtype), dot.lanes) for bits in (24 - 8 * place, 24))
        return as_type((as_type(words, dtype) << up) >> down, "int32")

    kind = "int32" if dot.signed else "uint32"
    return reduce(add, (byte(activations, place, kind) * byte(weights, place, "int32") for place in range(4)), sums)


_FORMS: dict[str, Callable[[Dot, Expr, Expr, Expr], Expr]] = {
    "vnni": _vnni,
    "pmadd": _pmadd,
    "sdot": _sdot,
    "smull": _smull,
    "portable": _portable,
}
