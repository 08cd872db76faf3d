"""y += W x for one band of a weight and one token panel: a routine for each format, shared by all shapes."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

from tvm import tirx

from sparsec.formats.format import Format
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.panels import for_width
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.tir import function

Multiply: TypeAlias = Callable[[Any, Operands], object]  # of a format


@cache
def product(
    multiply: Multiply, format: Format, dtypes: tuple[str, ...], cpu: Cpu, widths: tuple[int, ...]
) -> tirx.PrimFunc:
    """(x, y, rows, columns, tokens, width, *arrays), for panels of the given widths."""
    with function(f"{format.name.replace(':', 'of')}_product", (format, dtypes, cpu, widths)) as f:
        x, y = f.pointer("x"), f.pointer("y")
        rows, columns, tokens, width = (f.integer(name) for name in ("rows", "columns", "tokens", "width"))
        arrays = [f.pointer(f"array{number}", dtype) for number, dtype in enumerate(dtypes)]
        for_width(
            width,
            widths,
            lambda w: multiply(format, Operands(cpu, x, y, rows, columns, tokens, w // cpu.lanes, arrays)),
        )
    return f.built
