"""One band of an integer layer on one token panel: the product, and a single pass for all that follows it."""

from collections.abc import Sequence
from functools import cache

from tvm import tirx

from sparsec.epilogues import Scale
from sparsec.epilogues.sequence import Steps
from sparsec.formats.integer import Integer
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.integer.dot import as_type, dot_for
from sparsec.schedules.cpu.integer.products import multiply
from sparsec.schedules.cpu.panel_steps import PanelSteps, StepData
from sparsec.schedules.cpu.panels import PANEL, chunks, for_width
from sparsec.schedules.tir import Expr, Pointer, function, invoke, lanes_of, let, loop, splat


class RowSums:
    """Turns one row's sums into results. `excess` is what the input's zero-point added to each."""

    def __init__(self, steps: Steps, scale: Expr, excess: Expr, constants: Pointer, features: Expr) -> None:
        assert isinstance(steps.steps[0], Scale)  # the weight's, which takes the input's scale too
        factor, *others = (constants[number * features] for number in range(steps.constant_count))
        self._steps, self._excess, self._scalars = steps, let(excess), [*map(let, (factor * scale, *others))]

    def finished(self, sums: Expr, operands: Sequence[Expr]) -> Expr:
        lanes = lanes_of(sums)
        value = (sums - splat(self._excess, lanes)).astype(f"float32x{lanes}")
        return self._steps.apply(value, [splat(scalar, lanes) for scalar in self._scalars], operands)


def compute_integer_band(
    format: Integer,
    steps: Steps,
    on: PanelSteps,
    x: Pointer,
    lines: Expr,
    y: Pointer,
    rows: Expr,
    arrays: Sequence[Pointer],
    data: StepData,
) -> None:
    """x is a panel from `quantise_kernel`, with that many lines. The sums take the place of the results in y."""
    multiply(format, dot_for(on.cpu), on.width, x, y, (rows, lines - 1), arrays)
    grid, operands = x + (lines - 1) * PANEL, data.operands[: steps.operand_count]
    routine = _finishing_routine(steps, on.cpu, on.widths)
    invoke(routine, y, grid, arrays[0], rows, on.width, data.constants, data.features, *operands)


@cache
def _finishing_routine(steps: Steps, cpu: Cpu, widths: tuple[int, ...]) -> tirx.PrimFunc:
    with function("integer_steps", (steps, cpu, widths)) as f:
        y, grid, row_sums = f.pointer("y"), f.pointer("grid", "int32"), f.pointer("row_sums", "int32")
        rows, width = f.integer("rows"), f.integer("width")
        constants, features = f.pointer("constants"), f.integer("features")
        operands = [f.pointer(f"operand{number}") for number in range(steps.operand_count)]
        scale, zero = let(tirx.reinterpret("float32", grid[0])), let(grid[1])

        def finish(width: int) -> None:
            with loop(rows) as row:
                own = RowSums(steps, scale, zero * row_sums[row], constants + row, features)
                for token, lanes in chunks(width, cpu):
                    at = row * PANEL + token
                    sums = as_type(y.load(at, lanes), "int32")
                    y[at] = own.finished(sums, [operand.load(at, lanes) for operand in operands])

        for_width(width, widths, finish)
    return f.built
