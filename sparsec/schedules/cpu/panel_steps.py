"""Epilogue steps on the rows of one token panel."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from sparsec.epilogues import Norm
from sparsec.epilogues.sequence import Steps
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.panels import PANEL, chunks, for_width
from sparsec.schedules.tir import Expr, Function, Index, Pointer, Register, invoke, kernel, let, loop, splat


@dataclass(frozen=True)
class StepData:
    """What steps read besides the value, placed at some row of some panel."""

    constants: Pointer  # [constant][features]
    features: Expr
    operands: Sequence[Pointer]

    def at(self, panel: Index, row: Index) -> "StepData":
        offset = (panel * self.features + row) * PANEL
        return StepData(self.constants + row, self.features, [operand + offset for operand in self.operands])

    def after(self, steps: Steps) -> "StepData":
        constants = self.constants + steps.constant_count * self.features
        return StepData(constants, self.features, self.operands[steps.operand_count :])


@dataclass(frozen=True)
class PanelSteps:
    """Emits calls of routines that all layers with the same steps share."""

    cpu: Cpu
    widths: tuple[int, ...]
    width: Expr

    def run(self, steps: Steps, source: Pointer | None, result: Pointer, rows: Expr, data: StepData) -> None:
        """With no source, start from zero. A norm must be the first step, and be given all the rows."""
        routine = _routine(steps, source is None, self.cpu, self.widths)
        operands = data.operands[: steps.operand_count]
        invoke(routine, source or result, result, rows, self.width, data.constants, data.features, *operands)


@kernel("panel_steps")
def _routine(f: Function, steps: Steps, from_zero: bool, cpu: Cpu, widths: tuple[int, ...]) -> None:
    norm = steps.steps[0] if steps and isinstance(steps.steps[0], Norm) else None
    source, result = f.pointer("source"), f.pointer("result")
    rows, width = f.integer("rows"), f.integer("width")
    constants, features = f.pointer("constants"), f.integer("features")
    operands = [f.pointer(f"operand{number}") for number in range(steps.operand_count)]

    def finish(row: Expr, token: Index, value: Expr, lanes: int) -> None:
        at = row * PANEL + token
        scalars = [splat(constants[number * features + row], lanes) for number in range(steps.constant_count)]
        result[at] = steps.apply(value, scalars, [operand.load(at, lanes) for operand in operands])

    def pointwise(width: int) -> None:
        with loop(rows) as row:
            for token, lanes in chunks(width, cpu):
                value = splat(0.0, lanes) if from_zero else source.load(row * PANEL + token, lanes)
                finish(row, token, value, lanes)

    def normalise(width: int) -> None:
        assert norm
        for token, lanes in chunks(width, cpu):
            mean, factor = _statistics(norm, source + token, rows, lanes)
            with loop(rows) as row:
                finish(row, token, (source.load(row * PANEL + token, lanes) - mean) * factor, lanes)

    for_width(width, widths, normalise if norm else pointwise)


def _statistics(norm: Norm, x: Pointer, rows: Expr, lanes: int) -> tuple[Expr, Expr]:
    """Each token's mean and inverse deviation. The second pass also corrects the first one's rounding."""
    zero, count = splat(0.0, lanes), let(splat(rows.astype("float32"), lanes))
    total, drift, squares = Register(zero), Register(zero), Register(zero)
    rough = zero
    if norm.centred:
        with loop(rows) as row:
            total.add(x.load(row * PANEL, lanes))
        rough = let(total.get() / count)
    with loop(rows) as row:
        offset = let(x.load(row * PANEL, lanes) - rough)
        squares.add(offset * offset)
        if norm.centred:
            drift.add(offset)
    correction = let(drift.get() / count)
    variance = tirx.abs(squares.get() / count - correction * correction)
    return let(rough + correction), let(splat(1.0, lanes) / tirx.sqrt(variance + splat(norm.epsilon, lanes)))
