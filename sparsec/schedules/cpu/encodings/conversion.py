"""Convert fp32 token panels for a layer of another number type.

A converted panel is lines of 64 cells of 32 bits: first a line of scales for each group of inputs, and then the inputs.
Those are [inputs / word][token][word], ready to multiply. A format that gathers its words from any inputs reads
[input][token], and interleaves in registers.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

from tvm import tirx

from sparsec.formats.words import WORD
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.encoding import CHUNK, Chunk, Encoding
from sparsec.schedules.cpu.integer.dot import as_type, shuffle
from sparsec.schedules.cpu.integer.quantiser import Extremes, fitted_grid
from sparsec.schedules.cpu.panels import PANEL, width_of
from sparsec.schedules.tir import (
    Expr,
    Function,
    Index,
    Pointer,
    ceil_div,
    divide,
    either,
    function,
    index,
    invoke,
    kernel,
    lanes_of,
    let,
    loop,
    parallel,
    remainder,
    scratch,
    smaller,
    splat,
)

_FEATURES_PER_TASK = 512
_BLOCK = 16  # bytes, within which the instructions interleave


@dataclass(frozen=True)
class Conversion:
    """Layers with the same input and equal conversions share the result."""

    encoding: Encoding
    group: int  # inputs with one scale
    gathered: bool

    def scale_lines(self, features: Index) -> Any:
        return ceil_div(features, self.group)

    def lines(self, features: Index) -> Any:
        """Of a converted panel."""
        word, stride = self.encoding.word.inputs, self.encoding.stride
        return self.scale_lines(features) + ceil_div(ceil_div(features, word) * word * stride, PANEL)

    def convert(
        self,
        cpu: Cpu,
        source: Pointer,
        part: tuple[Expr, Expr],
        features: Expr,
        width: Expr,
        result: Pointer,
        constants: Pointer,
        factors: Pointer | None = None,
    ) -> None:
        """Emit the call for a panel's features from a first, at which `source` stands, and which starts a group."""
        first, count = part
        cells = result + self.scale_lines(features) * PANEL + first * self.encoding.stride
        arguments = (source, count, width, cells, result + divide(first, self.group) * PANEL, constants)
        invoke(_routine(self, factors is not None, cpu), *arguments, factors + first if factors else constants)


@kernel("to_{conversion.encoding.name}")
def conversion_kernel(f: Function, conversion: Conversion, fits_grid: bool, scaled: bool, cpu: Cpu) -> None:
    """(tokens, features, x, grid, factors, result). If `scaled`, each feature is first multiplied by its factor."""
    tokens, features = f.integer("tokens"), f.integer("features")
    x, grid, factors = f.pointers("x", "grid", "factors")
    result = f.pointer("result", "int32")
    step = max(_FEATURES_PER_TASK // conversion.group, 1) * conversion.group
    parts = let(ceil_div(features, step))
    tasks = let(ceil_div(tokens, PANEL) * parts)

    def locate(task: Expr) -> tuple[Expr, Expr, Expr, Pointer]:
        panel, first = let(divide(task, parts)), let(remainder(task, parts) * step)
        return panel, first, let(smaller(features - first, step)), x + (panel * features + first) * PANEL

    def scan(task: Expr, extremes: Extremes) -> None:
        panel, _, count, source = locate(task)
        held = let(smaller(tokens - panel * PANEL, PANEL))

        def show(width: Index) -> None:
            with loop(count) as feature, loop(0, width, extremes.lanes) as token:
                extremes.show(_held(source + feature * PANEL, token, extremes.lanes, width))

        either(held == PANEL, lambda: show(PANEL), lambda: show(held))

    if fits_grid:
        grid = scratch(2)
        grid[0], grid[1] = fitted_grid(tasks, scan, cpu.lanes)
    with parallel(tasks) as task:
        panel, first, count, source = locate(task)
        own, width = result + panel * conversion.lines(features) * PANEL, width_of(panel, tokens, cpu)
        conversion.convert(cpu, source, (first, count), features, width, own, grid, factors if scaled else None)


@cache
def _routine(conversion: Conversion, scaled: bool, cpu: Cpu) -> tirx.PrimFunc:
    """A chunk that reaches past the width repeats the last vector. A short last word repeats the last input."""
    encoding, lanes = conversion.encoding, cpu.lanes
    size, split = encoding.word.inputs, encoding.tokens(cpu) // lanes
    with function(f"convert_{encoding.name}", (conversion, scaled, cpu)) as f:
        x, features, width = f.pointer("x"), f.integer("features"), f.integer("width")
        cells, scales, grid, factors = f.pointer("cells", "int32"), *f.pointers("scales", "grid", "factors")
        with loop(0, features, conversion.group) as first, loop(0, width, CHUNK * lanes) as token:
            count = let(smaller(features - first, conversion.group))
            places = [let(first * PANEL + smaller(token + number * lanes, width - lanes)) for number in range(CHUNK)]

            def read(feature: Index, number: int) -> Expr:
                vector = x.load(places[number] + feature * PANEL, lanes)
                return let(vector * splat(factors[first + feature], lanes)) if scaled else vector

            own = scales + divide(first, conversion.group) * PANEL + token
            pack, target = encoding.packer(Chunk(cpu, read, count, own, grid)), cells + first * encoding.stride
            together = size * split if conversion.gathered else split  # vectors of tokens in one of cells
            with loop(0, count, 1 if conversion.gathered else size) as feature:
                inputs = [feature] if conversion.gathered else [smaller(feature + n, count - 1) for n in range(size)]
                for start in range(0, CHUNK, together):
                    packed = pack([(read(at, n), n) for n in range(start, start + together) for at in inputs])
                    packed = _for_interleaving(packed, size, split) if conversion.gathered else packed
                    target[feature * encoding.stride + divide(token + start * lanes, together)] = packed
    return f.built


def _for_interleaving(cells: Expr, size: int, split: int) -> Expr:
    """In the order that `interleave` turns into the tokens' own."""
    bits = 32 // (size * split)
    values, count = as_type(cells, f"int{bits}"), 8 * _BLOCK // bits
    order = [
        (lane * size + vector) * split + half for vector in range(size) for lane in range(WORD) for half in range(split)
    ]
    blocks = range(0, lanes_of(values), count)
    return as_type(shuffle([values], [block + at for block in blocks for at in order]), "int32")


def _held(row: Pointer, token: Expr, lanes: int, held: Index) -> Expr:
    """Zero in the lanes past the last token, which hold anything."""
    values = row.load(token, lanes)
    if isinstance(held, int):
        return values
    places = tirx.Ramp(tirx.const(0, "int32"), tirx.const(1, "int32"), lanes)
    return tirx.Select(places < splat(index(held - token).astype("int32"), lanes), values, splat(0.0, lanes))
