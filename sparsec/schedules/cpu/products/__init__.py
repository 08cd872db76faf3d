"""y += W x for one band of a weight and one token panel: a routine for each format, shared by all shapes."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

from tvm import tirx

from sparsec.formats.format import Format
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.encoding import Encoding
from sparsec.schedules.cpu.panels import PANEL, for_width, granule
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.tir import ceil_div, function, let, loop, splat

Multiply: TypeAlias = Callable[[Any, Operands], object]  # of a format


def unit_of(format: Format, encoding: Encoding, cpu: Cpu) -> int:
    """The product rounds a panel's width up to a multiple of this."""
    return max(granule(cpu), encoding.tokens(cpu) * (encoding.word.inputs if format.gathered else 1))


@cache
def product(
    multiply: Multiply, format: Format, encoding: Encoding, dtypes: tuple[str, ...], cpu: Cpu, widths: tuple[int, ...]
) -> tirx.PrimFunc:
    """(x, y, rows, columns, tokens, width, table, scales, *arrays), for panels of the given widths."""
    unit, name = unit_of(format, encoding, cpu), f"{format.name}_{encoding.name}" if encoding.converts else format.name
    widths = tuple(dict.fromkeys(ceil_div(width, unit) * unit for width in widths))
    with function(f"{name}_product", (format, encoding, dtypes, cpu, widths)) as f:
        x, y = f.pointer("x", "int32" if encoding.converts else "float32"), f.pointer("y", encoding.result)
        rows, columns, tokens, width = f.integers("rows", "columns", "tokens", "width")
        extras = f.pointer("table", "int32"), f.pointer("scales")
        arrays = [f.pointer(f"array{number}", dtype) for number, dtype in enumerate(dtypes)]
        encoding.declare(cpu)
        if unit > granule(cpu):
            held, width = width, let(ceil_div(width, unit) * unit)
            if encoding.result == "float32":  # what the spare lanes hold could be subnormal, and so slow to add to
                with loop(held, width, cpu.lanes) as token, loop(rows) as row:
                    y[row * PANEL + token] = splat(0.0, cpu.lanes)

        def emit(width: int) -> None:
            vectors = width // encoding.tokens(cpu)
            multiply(format, Operands(cpu, encoding, x, y, rows, columns, tokens, vectors, arrays, *extras))

        for_width(width, widths, emit)
    return f.built
