"""Choose at run time between a layer's panel kernel and its few-token kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm import tirx

from sparsec.hardware import Cpu
from sparsec.schedules.cpu.panels import PANEL, granule
from sparsec.schedules.tir import (
    Expr,
    Function,
    Pointer,
    either,
    function,
    invoke,
    kernel,
    loop,
    scratch,
    splat,
    symbol_of,
)


@dataclass(frozen=True)
class RowStage:
    kernel: tirx.PrimFunc  # (x, *operands, *arguments, tokens, y)
    operands: int  # that the caller gives
    arguments: int


def switch_kernel(
    panel_kernel: tirx.PrimFunc, stages: Sequence[RowStage], shape: tuple[int, int], most: int, cpu: Cpu
) -> tirx.PrimFunc:
    """(*the panel kernel's arguments, tokens, x, *(operands and arguments of each stage), y), all tensors in panels.

    Each stage's result is the first operand of the stage before it.
    """
    outputs, inputs = shape
    symbols = [symbol_of(kernel) for kernel in (panel_kernel, *(stage.kernel for stage in stages))]
    with function("few_or_" + symbols[0].rpartition("_")[0], (symbols, shape, most)) as f:
        for_panels = _declare(f, "panel", panel_kernel.params[:-1])
        tokens, x = f.integer("tokens"), f.pointer("x")
        given = [
            (
                [f.pointer(f"operand{number}_{at}") for at in range(stage.operands)],
                _declare(f, f"rows{number}", stage.kernel.params[-2 - stage.arguments : -2]),
            )
            for number, stage in enumerate(stages)
        ]
        y = f.pointer("y")

        def as_rows(panel: Pointer, features: int) -> Pointer:
            rows = scratch(tokens * features)
            invoke(_read_tokens(), panel, rows, tokens, features)
            return rows

        def few() -> None:
            source, passed = as_rows(x, inputs), list[Pointer]()
            for stage, (operands, arguments) in zip(stages[::-1], given[::-1], strict=True):
                result = scratch(tokens * outputs)
                own = [as_rows(operand, outputs) for operand in operands]
                invoke(stage.kernel, source, *passed, *own, *arguments, tokens, result)
                passed = [result]
            invoke(_write_tokens(granule(cpu)), passed[0], y, tokens, outputs)

        either(tokens <= most, few, lambda: invoke(panel_kernel, *for_panels, y))
    return f.built


def _declare(f: Function, prefix: str, parameters: Sequence[tirx.Var]) -> list[Pointer | Expr]:
    """Arguments that are only passed on."""
    return [
        (f.pointer if isinstance(parameter.ty, tvm.ir.PointerType) else f.integer)(f"{prefix}_{number}")
        for number, parameter in enumerate(parameters)
    ]


@kernel("read_tokens")
def _read_tokens(f: Function) -> None:
    panel, rows, tokens, features = (
        f.pointer("panel"),
        f.pointer("rows"),
        f.integer("tokens"),
        f.integer("features"),
    )
    with loop(tokens) as token, loop(features) as feature:
        rows[token * features + feature] = panel[feature * PANEL + token]


@kernel("write_tokens")
def _write_tokens(f: Function, width: int) -> None:
    """The lanes from the last token to the panel's width get zeros."""
    rows, panel, tokens, features = (
        f.pointer("rows"),
        f.pointer("panel"),
        f.integer("tokens"),
        f.integer("features"),
    )
    with loop(features) as feature:
        panel[feature * PANEL] = splat(0.0, width)
        panel[feature * PANEL] = rows[feature]
    with loop(1, tokens) as token, loop(features) as feature:
        panel[feature * PANEL + token] = rows[token * features + feature]
