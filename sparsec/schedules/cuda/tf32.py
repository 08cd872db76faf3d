"""fp32 on the tensor cores. It is the sum of two TF32 numbers, and three of their four products give about 20 bits.

Tensor cores truncate as they add, so on a long row their errors would all point one way. They only sum short runs,
which ordinary additions then round into the total (Ootomo and Yokota, 2022).
"""

from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.device import Array, as_bits, as_float, unrolled, unsigned
from sparsec.schedules.tir import Expr, Index


class Parts(NamedTuple):
    high: Array  # the top 19 bits
    finite: Array  # the same, but 0 if not finite, so that an infinity never meets a 0
    low: Array


def split(count: int, read: Callable[[Expr], Expr]) -> Parts:
    """`read` gives each value, as fp32 or as its bits."""
    high, finite, low = parts = Parts(*(device.registers(count, "uint32") for _ in range(3)))
    with unrolled(count) as i:
        value = tir.let(read(i))
        word = value if str(value.ty) == "uint32" else as_bits(value)
        high[i] = word & unsigned(0xFFFFE000)
        rest = tir.let(as_float(word) - as_float(high[i]))
        usable = tir.let(tirx.Not(tirx.isnan(rest)))
        finite[i] = tirx.Select(usable, high[i], unsigned(0))
        low[i] = tirx.Select(usable, as_bits(rest), unsigned(0))
    return parts


def multiply(sums: Array, at: Index, a: Parts, b: Parts, octets: int, steps: int = 1, short: bool = False) -> None:
    """A run of m16n8k8 products for each octet of operand B, added to the sums from `at` on. A `short` A is TF32."""
    run = device.zeros(octets * 4)
    for left, right in ((a.low, b.finite), (a.finite, b.low), (a.high, b.high))[short:]:  # the smallest first
        with unrolled(steps) as step, unrolled(octets) as octet:
            operands = left.address(step * 4), right.address((octet * steps + step) * 2)
            device.call("sparsec_mma_tf32", run.address(octet * 4), *operands)
    with unrolled(octets * 4) as i:
        sums[at + i] += run[i]
