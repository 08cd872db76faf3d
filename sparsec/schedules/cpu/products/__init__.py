"""y += W x for one band of a weight and one token panel: a routine for each format, shared by all shapes."""

from collections.abc import Callable
from functools import cache
from typing import Any

from tvm import tirx

from sparsec.formats.csr import Csr
from sparsec.formats.dense import Dense
from sparsec.formats.ell import Ell
from sparsec.formats.format import Format
from sparsec.formats.hyb import Hyb
from sparsec.formats.interleaved import Interleaved
from sparsec.formats.n_of_m import NOfM
from sparsec.formats.register_tiles import RegisterTiles
from sparsec.formats.sliced import Sliced
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.panels import for_width
from sparsec.schedules.cpu.products import csr, dense, ell, interleaved, n_of_m, register_tiles, sliced
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.tir import function

_ROUTINES: dict[type[Format], Callable[[Any, Operands], object]] = {
    Csr: csr.multiply,
    Dense: dense.multiply,
    Ell: ell.multiply,
    Hyb: ell.multiply_hybrid,
    Interleaved: interleaved.multiply,
    NOfM: n_of_m.multiply,
    RegisterTiles: register_tiles.multiply,
    Sliced: sliced.multiply,
}


@cache
def product(format: Format, dtypes: tuple[str, ...], cpu: Cpu, widths: tuple[int, ...]) -> tirx.PrimFunc:
    """(x, y, rows, columns, tokens, width, *arrays), for panels of the given widths."""
    multiply = next(_ROUTINES[kind] for kind in type(format).__mro__ if kind in _ROUTINES)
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
