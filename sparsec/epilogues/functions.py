"""Elementary functions on fp32 TIR expressions of any lane count, as polynomials that vectorise.

Each is within a few units in the last place, or 1e-6 absolutely for GELU, and passes a NaN on.
The coefficients are weighted minimax fits, highest power first.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import tvm_ffi
from tvm import tirx

Expr: TypeAlias = tirx.Expr

LOG2_E = math.log2(math.e)
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4  # the first has so few bits that n * it is exact
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves round(x) + the exponent's bias in the low bits

_EXP2 = (0.00132647242, 0.00967151324, 0.0555073376, 0.240222421, 0.693146978, 1.0)  # on [-0.5, 0.5]
_EXP = (0.00138435374, 0.00837425505, 0.0416680087, 0.166664301, 0.499999942, 1.0, 1.0)  # on ±ln(2)/2
_TAIL_ROOT = (-1.29395658e-05, 2.48886156e-4, -8.95172122e-4, -0.00942001552, -0.0244011435, 0.978572099)
_TAIL_SQUARINGS = 5  # the polynomial is the 32nd root of Φ(-x), on [0, 6]
_LOG2_ERFC = (3.10846874e-4, -0.00467185357, 0.0331828019, -0.152202305, -0.916782888, -1.62828904, 3.58041999e-05)
_SMALL_ERF = (0.00471992796, -0.0267581557, 0.11282838, -0.376126093, 1.12837917)  # erf(x) / x in x², below 0.5
_SMALL_TANH = (0.0171512944, -0.0529942299, 0.13324907, -0.333330758, 1.0)


def like(x: Expr, value: float, dtype: str = "float32") -> Expr:
    """A constant with as many lanes as x."""
    lanes = int(str(x.ty).partition("x")[2] or 1)
    scalar = tirx.const(value, dtype)
    return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes)


def once(value: Expr, use: Callable[[Expr], Expr]) -> Expr:
    """`use(value)`, with the value computed only once."""
    if isinstance(value, tirx.Var):
        return use(value)
    # TVM fails on a Let within the value of another, so those go in front.
    inner: list[tirx.Let] = []
    tvm_ffi.structural_walk(value, (tirx.Let, inner.append), order="pre")
    bindings = {binding.var: binding.value for binding in inner}
    variable = tirx.Var("t", value.ty)
    bindings[variable] = tvm_ffi.structural_map(value, (tirx.Let, lambda binding: binding.body), order="post")
    result = use(variable)
    for name, bound in reversed(bindings.items()):
        result = tirx.Let(name, bound, result)
    return result


def at_least(x: Expr, low: float) -> Expr:
    return once(x, lambda x: tirx.Select(x < like(x, low), like(x, low), x))


def at_most(x: Expr, high: float) -> Expr:
    return once(x, lambda x: tirx.Select(x > like(x, high), like(x, high), x))


def clip(x: Expr, low: float, high: float) -> Expr:
    x = x if low == -math.inf else at_least(x, low)
    return x if high == math.inf else at_most(x, high)


def relu(x: Expr) -> Expr:
    return at_least(x, 0.0)


def exp2_of_negative(x: Expr) -> Expr:
    """For x <= 0. It is exactly zero where the result would be subnormal."""
    return _exp2(at_least(x, -127.0))


def exp(x: Expr) -> Expr:
    def from_parts(x: Expr, whole: Expr) -> Expr:
        rest = x - whole * like(x, _LN2_HIGH) - whole * like(x, _LN2_LOW)
        # In two factors, since 2**whole alone can leave the range that the result is in.
        return once(
            tirx.floor(whole * like(x, 0.5)),
            lambda half: _polynomial(rest, _EXP) * _power_of_two(half) * _power_of_two(whole - half),
        )

    return once(
        clip(x, -105.0, 89.0),
        lambda x: once(tirx.floor(x * like(x, LOG2_E) + like(x, 0.5)), lambda whole: from_parts(x, whole)),
    )


def sigmoid(x: Expr) -> Expr:
    return _over_one_plus_exp2(like(x, 1.0), x * like(x, -LOG2_E))


def silu(x: Expr, slope: float = 1.0) -> Expr:
    return once(x, lambda x: _over_one_plus_exp2(x, x * like(x, -slope * LOG2_E)))


def tanh(x: Expr) -> Expr:
    def large(size: Expr) -> Expr:
        return like(x, 1.0) - _over_one_plus_exp2(like(x, 2.0), size * like(x, 2 * LOG2_E))

    return _odd(x, _SMALL_TANH, large)


def erf(x: Expr) -> Expr:
    return _odd(x, _SMALL_ERF, lambda size: like(x, 1.0) - _exp2(_polynomial(at_most(size, 4.0), _LOG2_ERFC)))


def gelu(x: Expr) -> Expr:
    """max(x, 0) - |x| Φ(-|x|), which needs no division and no exponential."""

    def tail(size: Expr) -> Expr:
        power = _polynomial(size, _TAIL_ROOT)
        for _ in range(_TAIL_SQUARINGS):
            power = once(power, lambda root: root * root)
        return power

    return once(x, lambda x: once(at_most(tirx.abs(x), 6.0), lambda size: relu(x) - size * tail(size)))


def gelu_tanh(x: Expr) -> Expr:
    slope = -2 * math.sqrt(2 / math.pi) * LOG2_E
    return once(x, lambda x: _over_one_plus_exp2(x, x * (x * x * like(x, slope * 0.044715) + like(x, slope))))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    def horner(x: Expr) -> Expr:
        total = like(x, coefficients[0])
        for coefficient in coefficients[1:]:
            total = total * x + like(x, coefficient)
        return total

    return once(x, horner)


def _exponent_bits(biased: Expr) -> Expr:
    bits = tirx.reinterpret(str(biased.ty).replace("float", "uint"), biased)
    return tirx.reinterpret(str(biased.ty), bits << like(biased, 23, "uint32"))


def _power_of_two(whole: Expr) -> Expr:
    return _exponent_bits(whole + like(whole, _ROUNDER))


def _exp2(x: Expr) -> Expr:
    """For x from -127, which gives zero, to 128, which gives infinity."""
    return once(
        x,
        lambda x: once(
            x + like(x, _ROUNDER),
            lambda biased: _polynomial(x - (biased - like(x, _ROUNDER)), _EXP2) * _exponent_bits(biased),
        ),
    )


def _over_one_plus_exp2(numerator: Expr, exponent: Expr) -> Expr:
    return numerator / (like(exponent, 1.0) + _exp2(clip(exponent, -64.0, 128.0)))


def _odd(x: Expr, small: Sequence[float], large: Callable[[Expr], Expr]) -> Expr:
    """A series near zero, where 1 - something would lose its digits."""

    def choose(x: Expr, size: Expr) -> Expr:
        signed = once(large(size), lambda value: tirx.Select(x < like(x, 0.0), like(x, 0.0) - value, value))
        return tirx.Select(size < like(x, 0.5), x * _polynomial(x * x, small), signed)

    return once(x, lambda x: once(tirx.abs(x), lambda size: choose(x, size)))
