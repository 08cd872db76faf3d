"""A linear layer with its epilogue, as one kernel on token panels."""

from dataclasses import dataclass, field
from functools import partial

from tvm import tirx

from sparsec.epilogues.sequence import Steps
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.conversion import Conversion
from sparsec.schedules.cpu.encodings.encoded import Encoded
from sparsec.schedules.cpu.encodings.encoding import Band
from sparsec.schedules.cpu.panel_steps import PanelSteps, StepData
from sparsec.schedules.cpu.panels import PANEL, width_of
from sparsec.schedules.cpu.products import Multiply, product
from sparsec.schedules.tir import (
    Expr,
    Function,
    Pointer,
    ceil_div,
    divide,
    index,
    invoke,
    kernel,
    let,
    loop,
    parallel,
    remainder,
    scratch,
    thread_count,
    when,
)


@dataclass(frozen=True)
class Stage:
    """One weight's product and the steps after it."""

    format: Encoded
    dtypes: tuple[str, ...]  # of its packed arrays
    steps: Steps
    multiply: Multiply = field(repr=False)


@dataclass(frozen=True)
class Handover:
    """The result is converted for the layers that read it, a band at a time, and is never stored as fp32."""

    conversion: Conversion
    scaled: bool


class _StageCode:
    """Declares a stage's arguments: band table, packed data, the steps' constants, the steps' operands."""

    def __init__(self, f: Function, name: str, stage: Stage, outputs: Expr, operands: int) -> None:
        self.stage = stage
        self.table, self.packed = f.pointer(f"{name}_table", "int64"), f.pointer(f"{name}_packed", "uint8")
        constants = f.pointer(f"{name}_constants")
        self.data = StepData(constants, outputs, [f.pointer(f"{name}_operand{n}") for n in range(operands)])
        self.banded, self.whole = stage.steps.split_at_norm()

    def band(self, number: Expr) -> tuple[Expr, Expr]:
        """Its first row, and how many it has."""
        return let(self._line(number)[0]), let(self._line(number)[1])

    def compute(
        self, on: PanelSteps, x: Pointer, inputs: Expr, tokens: Expr, y: Pointer, band: Expr, data: StepData
    ) -> None:
        stage, pair, rows = self.stage, self.stage.format, self.band(band)[1]
        arrays = [self.packed + self._line(band)[2 + number] for number in range(len(stage.dtypes))]
        table, scales, skipped = arrays[0], x, int(pair.encoding.tabled)
        x = x + pair.conversion.scale_lines(inputs) * PANEL if pair.conversion else x
        routine = product(stage.multiply, pair.format, pair.encoding, stage.dtypes[skipped:], on.cpu, on.widths)
        multiply = partial(invoke, routine, x, y, rows, inputs, tokens, on.width, table, scales, *arrays[skipped:])
        pair.encoding.compute(Band(on, y, rows, data, table, scales, multiply), self.banded)

    def _line(self, number: Expr) -> Pointer:
        return self.table + number * (2 + len(self.stage.dtypes))


@kernel("{main.format.name}_layer")
def layer_kernel(
    f: Function, main: Stage, side: Stage | None, handover: Handover | None, cpu: Cpu, widths: tuple[int, ...]
) -> None:
    """(tokens, inputs, outputs, bands, x, *main, *side, the handover's grid and factors, y).

    A side stage multiplies the same x, has the same bands, and gives the main stage its first operand, as the two
    halves of a gated layer do. Its result never leaves the thread's cache.
    """
    tokens, inputs, outputs, bands = f.integers("tokens", "inputs", "outputs", "bands")
    x = f.pointer("x")
    code = _StageCode(f, "main", main, outputs, main.steps.operand_count - bool(side))
    side_code = side and _StageCode(f, "side", side, outputs, side.steps.operand_count)
    grid, factors = f.pointers("grid", "factors") if handover else (x, x)
    y, lines = f.pointer("y"), main.format.conversion.lines(inputs) if main.format.conversion else inputs

    def compute_band(panel: Expr, band: Expr) -> None:
        on, source = PanelSteps(cpu, widths, width_of(panel, tokens, cpu)), x + panel * lines * PANEL
        row, rows = code.band(band)
        data = code.data.at(panel, row)
        if side_code:
            held = scratch(rows * PANEL)
            side_code.compute(on, source, inputs, tokens - panel * PANEL, held, band, side_code.data.at(panel, row))
            data = StepData(data.constants, outputs, [held, *data.operands])
        result = scratch(rows * PANEL) if handover else y + (panel * outputs + row) * PANEL
        code.compute(on, source, inputs, tokens - panel * PANEL, result, band, data)
        if handover:
            converted, own = (
                y + panel * handover.conversion.lines(outputs) * PANEL,
                factors if handover.scaled else None,
            )
            handover.conversion.convert(cpu, result, (row, rows), outputs, on.width, converted, grid, own)

    def finish_panel(panel: Expr) -> None:
        on, result = PanelSteps(cpu, widths, width_of(panel, tokens, cpu)), y + panel * outputs * PANEL
        on.run(code.whole, result, result, outputs, code.data.at(panel, 0).after(code.banded))

    panels = let(ceil_div(tokens, PANEL))
    if not code.whole:
        with parallel(panels * bands) as task:
            compute_band(let(divide(task, bands)), let(remainder(task, bands)))
    else:
        assert not side and not handover
        # A thread that has a whole panel normalises it while it is still in cache.
        threads = thread_count()
        shares_evenly = remainder(tokens, threads * PANEL) == 0  # a narrow last panel would leave a thread idle
        by_panel = tirx.any(threads == 1, shares_evenly, panels >= 8 * threads)
        parts = let(tirx.Select(by_panel, index(1), bands))
        with parallel(panels * parts) as task:
            panel, first = let(divide(task, parts)), let(remainder(task, parts))
            with loop(first, first + divide(bands, parts)) as band:
                compute_band(panel, band)
            with when(parts == 1):
                finish_panel(panel)
        with when(parts > 1), parallel(panels) as panel:
            finish_panel(panel)
