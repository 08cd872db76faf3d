"""What happens to a chunk's scores, [key][width], between attention's two products. Vector lanes are queries."""

from itertools import cycle

from tvm import tirx

from sparsec.epilogues.functions import LOG2_E, exp2_of_negative, tanh
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.attention.products import chunk_width, chunk_widths
from sparsec.schedules.cpu.panels import for_width
from sparsec.schedules.tir import Expr, Function, Register, kernel, lanes_of, let, loop, splat

SPARE_KEYS = 4  # rows after the last key's, which `exponentials_routine` overwrites

_INTERLEAVED = 4  # vectors, whose long dependent chains then overlap


def weight_of(score: Expr, largest: Expr) -> Expr:
    """The largest is subtracted first, as a mask of the lowest float would overflow when it is scaled."""
    return _exponential(score - largest)


def _exponential(x: Expr) -> Expr:
    return let(exp2_of_negative(x * splat(LOG2_E, lanes_of(x))))


def capped(score: Expr, cap: float) -> Expr:
    lanes = lanes_of(score)
    return let(tanh(score * splat(1 / cap, lanes)) * splat(cap, lanes)) if cap else score


@kernel("attention_cap")
def cap_routine(f: Function, cap: float, cpu: Cpu) -> None:
    scores, count, lanes = f.pointer("scores"), f.integer("count"), 2 * cpu.lanes
    scores[count] = splat(0.0, lanes)
    with loop(0, count, lanes) as at:
        scores[at] = capped(scores.load(at, lanes), cap)


@kernel("attention_mask")
def mask_routine(f: Function, masked: bool, cpu: Cpu) -> None:
    """Adds the mask, if there is one, and finds each query's largest score."""
    chunk, lanes = chunk_width(cpu), cpu.lanes
    scores, mask, largest = f.pointer("scores"), f.pointer("mask"), f.pointer("largest")
    keys, width = f.integer("keys"), f.integer("width")
    with loop(0, width, lanes) as lane:
        top = Register(splat(float("-inf"), lanes))
        with loop(keys) as key:
            if masked:
                scores[key * width + lane] = scores.load(key * width + lane, lanes) + mask.load(
                    key * chunk + lane, lanes
                )
            top.set(tirx.max(scores.load(key * width + lane, lanes), top.get()))
        largest[lane] = top.get()


@kernel("attention_exponentials")
def exponentials_routine(f: Function, cpu: Cpu) -> None:
    """Leaves the exponentials in the scores, and the inverse of their sum in the factors."""
    scores, largest, factors = f.pointer("scores"), f.pointer("largest"), f.pointer("factors")
    keys, width = f.integer("keys"), f.integer("width")

    def exponentiate(width: int) -> None:
        # LLVM takes a value of three vectors apart into scalars if it lives through a loop, so none does.
        places, together = range(0, width, cpu.lanes), max(_INTERLEAVED * cpu.lanes // width, 1)
        lanes, one = together * width, splat(1.0, cpu.lanes)
        scores[keys * width] = splat(float("-inf"), lanes)
        tops = [let(largest.load(at, cpu.lanes)) for at in places]
        totals = [Register(splat(0.0, cpu.lanes)) for _ in places]
        with loop(0, keys * width, lanes) as first:
            parts = range(0, lanes, cpu.lanes)
            shifted = [scores.load(first + at, cpu.lanes) - top for at, top in zip(parts, cycle(tops))]
            weights = _exponential(tirx.Shuffle(shifted, list(range(lanes))))
            for at, total in zip(parts, cycle(totals)):
                scores[first + at] = weight = let(tirx.Shuffle([weights], list(range(at, at + cpu.lanes))))
                total.add(weight)
        for at, total in zip(places, totals, strict=True):  # a sum is 1 or more, unless there is no key
            factors[at] = one / tirx.Select(total.get() < one, one, total.get())

    for_width(width, chunk_widths(cpu), exponentiate)
