"""Read weights that are stored in fewer than 32 bits."""

from tvm import tirx

from sparsec.hardware import Cpu
from sparsec.schedules.tir import Expr, Index, Pointer, let, loop, scratch, splat, view

_REBIAS = 2.0 ** (127 - 15)


def load_weights(values: Pointer, at: Index, lanes: int, cpu: Cpu) -> Expr:
    """As fp32. uint16 holds bfloat16, and the scale of int8 is the epilogue's business."""
    stored, dtype, suffix = values.load(at, lanes), str(values.buffer.dtype), f"x{lanes}" if lanes > 1 else ""

    def bits(value: int) -> Expr:
        return splat(tirx.const(value, "uint32"), lanes)

    if dtype == "uint16":
        return tirx.reinterpret(f"float32{suffix}", stored.astype(f"uint32{suffix}") << bits(16))
    if dtype == "float16" and lanes == 1 and "f16c" in cpu.features:
        # LLVM would insert a lone half into some live register, and so make it wait for that register's value.
        several = tirx.call_llvm_pure_intrin(
            "float32x4", "llvm.arithmetic.fence", values.load(at, 4).astype("float32x4")
        )
        return tirx.Shuffle([let(several)], [0])
    if dtype != "float16" or {"f16c", "asimd"} & set(cpu.features):
        return stored.astype(f"float32{suffix}")
    # Without the instruction, LLVM would call a library function for each value.
    half = let(tirx.reinterpret(f"uint16{suffix}", stored).astype(f"uint32{suffix}"))
    size = let(half & bits(0x7FFF))
    finite = tirx.reinterpret(f"float32{suffix}", size << bits(13)) * splat(_REBIAS, lanes)
    beyond = tirx.Select(size >= bits(0x7C00), bits(0x7F800000), bits(0))
    return tirx.reinterpret(
        f"float32{suffix}", tirx.reinterpret(f"uint32{suffix}", finite) | beyond | (half ^ size) << bits(16)
    )


def widened_run(values: Pointer, count: Index, most: int, cpu: Cpu) -> Pointer:
    """`count` values as fp32, for a kernel that reads each several times or singly. There are never over `most`."""
    if str(values.buffer.dtype) == "float32":
        return view(values)
    wide = scratch(most + cpu.lanes)
    with loop(0, count, cpu.lanes) as at:
        wide[at] = load_weights(values, at, cpu.lanes, cpu)
    return wide
