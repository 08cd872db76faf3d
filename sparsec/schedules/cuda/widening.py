"""From a weight's narrow codes to the numbers that a kernel multiplies.

Converting an integer is slow on a GPU. So a code becomes the low bits of a float whose last place is worth 1, and the
rest of that float is subtracted, along with the zero-point.
"""

from sparsec.formats.cuda import Codes
from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.device import as_float, unsigned, value_of
from sparsec.schedules.tir import Expr

_FLOAT_BASE, _HALF_BASE = 0x4B000000, 0x6400  # 2²³ and 2¹⁰
_BOTH_HALVES = 0x10001
_SIGN = 0x80  # flipped, it adds 128 to an int8

Group = tuple[Expr, Expr]  # a scale, and a zero-point as uint32


def to_float(codes: Codes, bits: Expr, group: Group | None = None) -> Expr:
    """The code is the lowest of the bits."""
    if codes.bits == 16:
        return tir.let(value_of("float32", "sparsec_widen", bits) if codes.type == "float16" else as_float(bits << 16))
    base = unsigned(_FLOAT_BASE if group else _FLOAT_BASE | _SIGN)
    raised = as_float(bits & unsigned((1 << codes.bits) - 1) ^ base)
    return tir.let((raised - as_float(base | group[1])) * group[0] if group else raised - as_float(base))


def to_halves(codes: Codes, bits: Expr, group: Group | None = None) -> Expr:
    """Two codes, which start at bits 0 and 16."""
    base = unsigned((_HALF_BASE if group else _HALF_BASE | _SIGN) * _BOTH_HALVES)
    raised = bits & unsigned(((1 << codes.bits) - 1) * _BOTH_HALVES) ^ base
    if not group:
        return value_of("uint32", "sparsec_subtract_halves", raised, base)
    levels = value_of("uint32", "sparsec_subtract_halves", raised, group[1] * unsigned(_BOTH_HALVES) + base)
    return value_of("uint32", "sparsec_multiply_halves", levels, device.as_halves(group[0], group[0]))
