"""One band of an integer layer on one token panel: the product, and a single pass for all that follows it."""

from collections.abc import Sequence
from functools import cache

from tvm import tirx

from sparsec.epilogues.sequence import Steps
from sparsec.formats.integer import Integer
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.integer.dot import as_type, dot_for
from sparsec.schedules.cpu.integer.products import multiply
from sparsec.schedules.cpu.panel_steps import PanelSteps, StepData
from sparsec.schedules.cpu.panels import PANEL, chunks, for_width
from sparsec.schedules.tir import Expr, Pointer, function, invoke, let, loop, splat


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
    """Correct for the input's zero-point, multiply by its scale, and apply the steps."""
    with function("integer_steps", (steps, cpu, widths)) as f:
        y, grid, row_sums = f.pointer("y"), f.pointer("grid", "int32"), f.pointer("row_sums", "int32")
        rows, width = f.integer("rows"), f.integer("width")
        constants, features = f.pointer("constants"), f.integer("features")
        operands = [f.pointer(f"operand{number}") for number in range(steps.operand_count)]
        scale, zero = let(tirx.reinterpret("float32", grid[0])), let(grid[1])

        def finish(width: int) -> None:
            with loop(rows) as row:
                excess = let(zero * row_sums[row])
                scalars = [let(constants[number * features + row]) for number in range(steps.constant_count)]
                for token, lanes in chunks(width, cpu):
                    at = row * PANEL + token
                    sums = as_type(y.load(at, lanes), "int32") - splat(excess, lanes)
                    y[at] = steps.apply(
                        sums.astype(f"float32x{lanes}") * splat(scale, lanes),
                        [splat(scalar, lanes) for scalar in scalars],
                        [operand.load(at, lanes) for operand in operands],
                    )

        for_width(width, widths, finish)
    return f.built
