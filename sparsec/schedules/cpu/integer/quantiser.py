"""The arithmetic of QuantizeLinear and DynamicQuantizeLinear, on vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from sparsec.formats.words import WORD
from sparsec.schedules.cpu.integer.dot import Dot, across, as_type, shuffle
from sparsec.schedules.tir import Expr, Register, divide, lanes_of, let, loop, parallel, scratch, smaller, splat

_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000  # adding it leaves the nearest whole number in the low bits
_EVERY_BYTE = 0x01010101
_MOST_TASKS = 64


@dataclass(frozen=True)
class Quantiser:
    scale: Expr
    zero_point: Expr  # as fp32, from 0 to 255
    dot: Dot
    exact: bool = True  # whether a value within rounding of a tie falls as ONNX's division has it

    @property
    def stored_zero(self) -> Expr:
        """The byte that stands for zero, as the instruction reads it."""
        return self.zero_point.astype("int32") - (128 if self.dot.signed else 0)

    def pack(self, vectors: Sequence[Expr]) -> Expr:
        """An int32 vector with the levels of four vectors in its bytes, as the instruction reads them."""
        words = self._words(vectors)
        return as_type(
            words ^ splat(_unsigned(0x80 * _EVERY_BYTE), lanes_of(words)) if self.dot.signed else words, "int32"
        )

    def levels(self, vectors: Sequence[Expr]) -> Expr:
        """A uint8 vector with the levels of four vectors, one after another."""
        words = as_type(self._words(vectors), "uint8")
        return shuffle([words], [byte for place in range(WORD) for byte in range(place, lanes_of(words), WORD)])

    def _words(self, vectors: Sequence[Expr]) -> Expr:
        """The carries between the bytes cancel."""
        lanes = lanes_of(vectors[0])
        words = splat((self.zero_point.astype("uint32") - _unsigned(_ROUNDER_BITS)) * _unsigned(_EVERY_BYTE), lanes)
        for place, vector in enumerate(vectors):
            words += as_type(self._steps(vector), "uint32") << splat(_unsigned(8 * place), lanes)
        return words

    def _steps(self, x: Expr) -> Expr:
        lanes = lanes_of(x)
        low, high = (splat((level - self.zero_point) * self.scale, lanes) for level in (0.0, 255.0))
        x, inverse = let(tirx.min(tirx.max(x, low), high)), splat(1.0 / self.scale, lanes)
        if not self.exact:
            return x * inverse + splat(_ROUNDER, lanes)
        rough = let(x * inverse)  # one correction makes it equal to the quotient
        return let((rough * splat(-1.0 * self.scale, lanes) + x) * inverse + rough) + splat(_ROUNDER, lanes)


class Extremes:
    """The least and the greatest of zero and all that it is shown."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self._low, self._high = Register(splat(0.0, lanes)), Register(splat(0.0, lanes))

    def show(self, values: Expr) -> None:
        values = let(values)
        self._low.set(tirx.min(values, self._low.get()))
        self._high.set(tirx.max(values, self._high.get()))

    def across_lanes(self) -> tuple[Expr, Expr]:
        return across(self._low.get(), tirx.min), across(self._high.get(), tirx.max)


def fitted_grid(parts: Expr, scan: Callable[[Expr, Extremes], None], lanes: int) -> tuple[Expr, Expr]:
    """DynamicQuantizeLinear's scale and zero-point for all that `scan` shows of each part."""
    found, tasks = scratch(2 * _MOST_TASKS), let(smaller(parts, _MOST_TASKS))
    with parallel(tasks) as task:
        extremes = Extremes(WORD * lanes)
        with loop(divide(task * parts, tasks), divide((task + 1) * parts, tasks)) as part:
            scan(let(parts - 1 - part), extremes)  # what was written last is still in cache
        found[2 * task], found[2 * task + 1] = extremes.across_lanes()
    overall = Extremes(1)
    with loop(2 * tasks) as at:
        overall.show(found[at])
    low, high = overall.across_lanes()
    scale = let(tirx.Select(high > low, (high - low) / 255.0, splat(1.0, 1)))
    return scale, let(tirx.nearbyint(tirx.min(tirx.max(0.0 - low / scale, 0.0), 255.0)))


def _unsigned(value: int) -> Expr:
    return tirx.const(value, "uint32")
