"""fp32 arithmetic on weights that may be stored in fewer bits. Any format can hold them."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from tvm import tirx

from sparsec.formats.words import Word
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.encoding import Encoding
from sparsec.schedules.tir import Expr, Index, Pointer, let, loop, scratch, splat, view

WIDENED_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "int8"}

_REBIAS = 2.0 ** (127 - 15)


@dataclass(frozen=True)
class Widened(Encoding):
    """A kernel widens the weights as it reads them. The scale of int8 is the epilogue's business."""

    type: str = "float32"

    bits = 32
    word = Word()
    converts = tabled = False

    @property
    def name(self) -> str:
        return next(name for name, own in WIDENED_TYPES.items() if own == self.type)

    @property
    def dtype(self) -> str:
        """TVM's LLVM back end has no bfloat16."""
        return "uint16" if self.type == "bfloat16" else self.type

    @property
    def value_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """In the type itself. For int8 they must be whole numbers."""
        with np.errstate(over="ignore"):
            return values.astype(ml_dtypes.bfloat16 if self.type == "bfloat16" else self.type, copy=False)

    def holds(self, values: np.ndarray) -> bool:
        """Exactly. A sample spares ordinary values the whole conversion."""
        parts = (values[-2:], values)
        return all(np.array_equal(self.nearest(part).astype(np.float32), part, equal_nan=True) for part in parts)

    def stored(self, values: np.ndarray) -> np.ndarray:
        return self.nearest(values).view(self.dtype)

    def weights(self, values: Pointer, cpu: Cpu) -> Expr:
        return splat(load_weights(values, 0, 1, cpu), cpu.lanes)

    def multiply_add(self, sums: Expr | None, inputs: Expr, weights: Expr, cpu: Cpu) -> Expr:
        return sums + weights * inputs


def widened(stored: np.ndarray) -> np.ndarray:
    """What `load_weights` gives."""
    return (stored.view(ml_dtypes.bfloat16) if stored.dtype == np.uint16 else stored).astype(np.float32, copy=False)


def load_weights(values: Pointer, at: Index, lanes: int, cpu: Cpu) -> Expr:
    """As fp32, from the array that `Widened.stored` gave."""
    stored, dtype, suffix = values.load(at, lanes), str(values.buffer.dtype), f"x{lanes}" if lanes > 1 else ""

    def bits(value: int) -> Expr:
        return splat(value, lanes, "uint32")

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
