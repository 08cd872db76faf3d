"""The epilogue in row-major layout, where the lanes are features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from tvm import tirx

from sparsec.epilogues import Norm, Step
from sparsec.schedules.tir import Expr, Function, Index, Pointer, Register, divide, lanes_of, let, loop, splat


@dataclass(frozen=True)
class _Bound:
    step: Step
    constants: Sequence[Pointer]
    operands: Sequence[Pointer]


class RowEpilogue:
    """Declares the kernel's next arguments: every step's operands, then every step's constants."""

    def __init__(self, kernel: Function, steps: Sequence[Step], outputs: int, lanes: int) -> None:
        self._outputs, self._lanes = outputs, lanes
        operands = [[kernel.pointer(f"operand{n}_{i}") for i in range(s.operands)] for n, s in enumerate(steps)]
        self._stages: list[list[_Bound]] = [[]]  # each after the first starts with a norm
        for number, step in enumerate(steps):
            constants = [kernel.pointer(f"constant{number}_{i}") for i in range(len(step.constants))]
            if isinstance(step, Norm):
                self._stages.append([])
            self._stages[-1].append(_Bound(step, constants, operands[number]))

    @property
    def needs_whole_rows(self) -> bool:
        return len(self._stages) > 1

    def finish_band(self, sums: Pointer, y: Pointer, token: Index, first: Expr, end: Expr) -> None:
        """Store features first..end of one token, which `sums` holds from its start, after the steps before a norm."""

        def finish(feature: Expr, lanes: int) -> None:
            value = self._apply(self._stages[0], sums.load(feature - first, lanes), token, feature)
            y[token * self._outputs + feature] = value

        self._over_features(first, end, finish)

    def finish_row(self, y: Pointer, token: Index) -> None:
        for stage in self._stages[1:]:
            self._normalise(stage, y + token * self._outputs, token)

    def _normalise(self, stage: Sequence[_Bound], row: Pointer, token: Index) -> None:
        norm = stage[0].step
        assert isinstance(norm, Norm)
        mean = self._mean(row.load) if norm.centred else splat(0.0, 1)

        def centred(feature: Expr, lanes: int) -> Expr:
            return let(row.load(feature, lanes) - splat(mean, lanes))

        variance = self._mean(lambda feature, lanes: (value := centred(feature, lanes)) * value)
        scale = let(splat(1.0, 1) / tirx.sqrt(variance + splat(norm.epsilon, 1)))

        def finish(feature: Expr, lanes: int) -> None:
            row[feature] = self._apply(stage, centred(feature, lanes) * splat(scale, lanes), token, feature)

        self._over_features(0, self._outputs, finish)

    def _mean(self, term: Callable[[Expr, int], Expr]) -> Expr:
        totals = {lanes: Register(splat(0.0, lanes)) for lanes in (self._lanes, 1)}
        self._over_features(0, self._outputs, lambda feature, lanes: totals[lanes].add(term(feature, lanes)))
        parts = (tirx.Shuffle([totals[self._lanes].get()], [lane]) for lane in range(self._lanes))
        return let(reduce(add, parts, totals[1].get()) / splat(self._outputs, 1))

    def _over_features(self, first: Index, end: Index, emit: Callable[[Expr, int], None]) -> None:
        """`first` is a multiple of the lanes, and so is `end` unless it is the last feature."""
        whole = let(divide(end, self._lanes) * self._lanes)
        with loop(first, whole, self._lanes) as feature:
            emit(feature, self._lanes)
        if self._outputs % self._lanes:
            with loop(whole, end) as feature:
                emit(feature, 1)

    def _apply(self, stage: Sequence[_Bound], value: Expr, token: Index, feature: Expr) -> Expr:
        lanes = lanes_of(value)
        for bound in stage:
            constants = [constant.load(feature, lanes) for constant in bound.constants]
            operands = [operand.load(token * self._outputs + feature, lanes) for operand in bound.operands]
            value = bound.step.apply(let(value), constants, operands)
        return value
