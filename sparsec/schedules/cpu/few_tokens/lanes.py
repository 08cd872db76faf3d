"""Ways to fill a vector's lanes from stored weights."""

import numpy as np
from tvm import tirx

from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.widened import load_weights
from sparsec.schedules.tir import Expr, Pointer, index, lanes_of, let, splat

LINE_BYTES = 64


def per_line(array: Pointer) -> int:
    return LINE_BYTES // np.dtype(str(array.buffer.dtype)).itemsize


def join(scalars: list[Expr]) -> Expr:
    """Plain loads and inserts: the gather instruction is slower on AMD, and on Intel since its security fix."""
    return tirx.Shuffle(scalars, list(range(len(scalars))))


def pick_bytes(cpu: Cpu, table: Expr, places: Expr) -> Expr:
    """Each from its own 16 bytes of the table. A negative place gives zero."""
    count = lanes_of(table)
    x86 = "llvm.x86.avx2.pshuf.b" if count == 32 else "llvm.x86.ssse3.pshuf.b.128"
    name = "llvm.aarch64.neon.tbl1" if "asimd" in cpu.features else x86
    return tirx.call_llvm_pure_intrin(f"int8x{count}", name, table, places)


def expansion_table() -> np.ndarray:
    """For each mask byte, a byte shuffle that spreads stored values over eight lanes and zeroes the rest.

    Shuffles do not cross the halves, so the load straddles them: the low half's values end in the middle.
    """
    kept = ((np.arange(256)[:, None] >> np.arange(8)) & 1).reshape(-1, 2, 4)
    source = np.cumsum(kept, axis=2) - 1
    source[:, 0] += 4 - kept[:, 0].sum(axis=1, keepdims=True)
    return np.where(kept, source * 0x04040404 + 0x03020100, -1).astype(np.int32).ravel()


def expand_guided(cpu: Cpu, masks: Pointer, values: Pointer, table: Pointer) -> tuple[list[Expr], Expr]:
    """Spread values over the 32 rows of four mask bytes and their guides. Returns the vectors and how far to go on."""
    vectors = []
    for byte in range(4):
        middle, order = let(index(masks[4 + byte])), table + let(index(masks[byte]) * 8)
        for at in range(0, 8, cpu.lanes):
            stored = load_weights(values, middle - 4 + at, cpu.lanes, cpu)
            vectors.append(let(_shuffle(cpu, stored, order.load(at, cpu.lanes))))
    return vectors, middle


def expand(cpu: Cpu, masks: Pointer, values: Pointer) -> tuple[list[Expr], Expr]:
    """The same without guides, for AVX-512."""
    low, high = (let(tirx.reinterpret("uint16", masks.load(at, 2)).astype("uint32")) for at in (0, 2))
    used = let(_count(low, 16))
    return [_expand_avx512(cpu, low, values), _expand_avx512(cpu, high, values + used)], used + _count(high, 16)


def _expand_avx512(cpu: Cpu, mask: Expr, values: Pointer) -> Expr:
    bits = join([tirx.const(1 << lane, "uint32") for lane in range(16)])
    kept = tirx.NE(tirx.Broadcast(mask, 16) & bits, splat(0, 16, "uint32"))
    stored, zero = load_weights(values, 0, 16, cpu), splat(0.0, 16)
    if "avx512f" in cpu.features:  # from a register: the load form is microcoded on Zen 4
        return tirx.call_llvm_pure_intrin("float32x16", "llvm.x86.avx512.mask.expand", stored, zero, kept)
    earlier = [_count(mask, lane) for lane in range(16)]
    return tirx.Select(kept, join([load_weights(values, at, 1, cpu) for at in earlier]), zero)


def _shuffle(cpu: Cpu, vector: Expr, order: Expr) -> Expr:
    table, places = (tirx.reinterpret(f"int8x{4 * cpu.lanes}", operand) for operand in (vector, order))
    return tirx.reinterpret(f"float32x{cpu.lanes}", pick_bytes(cpu, table, places))


def _count(mask: Expr, bits: int) -> Expr:
    """How many of the lowest bits are set."""
    return index(tirx.popcount(mask & tirx.const((1 << bits) - 1, "uint32")))
