"""Epilogue steps with no product before them, as one kernel on token panels."""

from sparsec.epilogues.sequence import Steps
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.panel_steps import PanelSteps, StepData
from sparsec.schedules.cpu.panels import PANEL, width_of
from sparsec.schedules.tir import Function, ceil_div, kernel, parallel


@kernel("panel_chain")
def chain_kernel(f: Function, steps: Steps, cpu: Cpu, widths: tuple[int, ...]) -> None:
    """(tokens, features, constants, x, *operands, y). With no steps, it copies.

    x and each operand may be part of wider panels, so each is a pointer, its first feature, and the features stored.
    """
    pointwise, whole = steps.split_at_norm()
    tokens, features, constants = f.integer("tokens"), f.integer("features"), f.pointer("constants")
    parts = [
        (f.pointer(f"tensor{n}"), f.integer(f"start{n}"), f.integer(f"stored{n}"))
        for n in range(1 + steps.operand_count)
    ]
    y = f.pointer("y")
    with parallel(ceil_div(tokens, PANEL)) as panel:
        on = PanelSteps(cpu, widths, width_of(panel, tokens, cpu))
        source, *operands = (tensor + (panel * stored + start) * PANEL for tensor, start, stored in parts)
        data, result = StepData(constants, features, operands), y + panel * features * PANEL
        if pointwise or not whole:
            on.run(pointwise, source, result, features, data)
        if whole:
            on.run(whole, result if pointwise else source, result, features, data.after(pointwise))
