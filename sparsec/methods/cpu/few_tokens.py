"""Layers and chains on a few tokens. Activations stay in rows, and the vector lanes come from the weights."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeAlias

import numpy as np
from tvm import relax, tirx

from sparsec import ir
from sparsec.costs.cost_model import Work
from sparsec.formats.few_tokens.base import RowFormat, padded_rows
from sparsec.formats.few_tokens.columns import BitmaskColumns, Csc, DenseColumns
from sparsec.formats.few_tokens.gathered import CscOrSell, FewTokenSell
from sparsec.hardware import Cpu
from sparsec.methods.cpu.base import CountedMethod
from sparsec.ops import Chain, Linear
from sparsec.passes.graph import Var
from sparsec.passes.lower.kernel_calls import bind_kernel
from sparsec.passes.lower.operators import Lowering
from sparsec.passes.select.site import Site
from sparsec.passes.shapes import tokens_of
from sparsec.schedules.cpu.encodings.encoded import encoded
from sparsec.schedules.cpu.few_tokens import paths
from sparsec.schedules.cpu.few_tokens.columns import BitmaskColumn, DenseColumn
from sparsec.schedules.cpu.few_tokens.expanded import Reader
from sparsec.schedules.cpu.few_tokens.lanes import expansion_table
from sparsec.schedules.cpu.few_tokens.layer import TOKEN_BLOCK, row_chain, row_layer
from sparsec.schedules.cpu.few_tokens.lookup import lookup_kernel
from sparsec.schedules.cpu.few_tokens.paths import MOST_LISTED_TOKENS, NARROW, SWITCH_DENSITY, WIDE
from sparsec.sparsity.pattern import Pattern

Call: TypeAlias = tuple[tirx.PrimFunc, list[relax.Expr | int]]

_ANY_TOKENS = range(1, 1 << 62)
_MANY_TOKENS = 48  # from here on, token panels serve the neighbouring layers too
_RECTIFIED_DENSITIES = (0.9, 0.5, 0.1)  # what a ReLU lets through is known only at run time


class RowMethod(CountedMethod):
    layout = "rows"
    path: ClassVar[Any]  # its routines, as a `MakePath`

    def in_reserve(self, site: Site, format: Any) -> bool:
        return site.tokens >= _MANY_TOKENS

    def densities(self, site: Site) -> Sequence[float]:
        return _RECTIFIED_DENSITIES if site.rectified else (1.0,)

    def variants(self, format: RowFormat) -> list[RowFormat]:
        return [replace(format, tallest=rows) for rows in (format.tallest // 2, format.tallest * 2)]

    def tasks(self, layer: Linear, format: RowFormat, tokens: int, threads: int) -> np.ndarray:
        return np.add.reduceat(format.row_work(layer.weight), format.cuts(layer.weight)[:-1])

    def lower(self, lowering: Lowering, var: Var, layer: Linear, format: RowFormat) -> None:
        graph, tokens = lowering.graph, tokens_of(var)
        kernel, own = self.call(layer, format, range(tokens, tokens + 1) if isinstance(tokens, int) else _ANY_TOKENS)
        bind_kernel(graph, var, kernel, [*graph.arguments(var), *own, tokens], layer.names)

    def call(self, layer: Linear, format: RowFormat, tokens: range) -> Call:
        """The kernel, and its arguments between the layer's tensors and the token count."""
        arrays = self.arrays(layer, format)
        kernel, constants = row_layer(self.path, format, arrays, layer.weight.shape, layer.epilogue, self.cpu, tokens)
        return kernel, [*map(ir.constant, constants), len(arrays["cuts"]) - 1]

    def arrays(self, layer: Linear, format: Any) -> dict[str, np.ndarray]:
        """All that its routines read."""
        return dict(zip(format.array_names, encoded(format, layer.stored).pack(layer.weight), strict=True))

    def reader(self, format: Any) -> Reader:
        """Of a dense format."""
        return DenseColumn

    def look_up(self, layer: Any) -> Call:
        """The kernel that reads rows of a dense weight, and its arguments between the rows and their count."""
        arrays, inputs = self.arrays(layer, layer.format), layer.weight.shape[1]
        dtypes = {name: str(array.dtype) for name, array in arrays.items()}
        kernel = lookup_kernel(self.reader(layer.format), layer.format, dtypes, inputs, self.cpu)
        return kernel, [*map(ir.constant, arrays.values()), len(arrays["cuts"]) - 1]


class DenseRows(RowMethod):
    path = staticmethod(partial(paths.column_path, DenseColumn))
    expands = False

    def formats(self, threads: int) -> list[RowFormat]:
        return [DenseColumns(threads=threads)]

    def work(self, site: Site, format: RowFormat, tokens: int, density: float = 1.0) -> Work:
        pattern, size = site.pattern, self.bytes(site, format)
        vectors = padded_rows(pattern) * pattern.columns / self.cpu.lanes
        if tokens > MOST_LISTED_TOKENS:
            blocks = math.ceil(tokens / TOKEN_BLOCK)
            counts = {"byte": size, "expand": vectors * self.expands, "staged_vector": vectors}
            staged = {kind: blocks * count for kind, count in counts.items()}
            return (
                edges(pattern, tokens) | staged | {"staged_multiply": vectors * tokens, "row_input": 0}
            )  # none listed
        read = 1 - (1 - density) ** tokens
        columns = pattern.columns * format.bands(pattern.rows, pattern.rows * pattern.columns)
        if self.expands:
            counts = {"byte": size, "expand": vectors, "masked_column": columns}
        else:
            counts = {"streamed_byte": size, "listed_column": columns}
        counts |= {"listed_multiply": vectors, "further_token": vectors * (tokens - 1)}
        return edges(pattern, tokens) | {kind: read * count for kind, count in counts.items()}


class BitmaskRows(DenseRows):
    path = staticmethod(partial(paths.column_path, BitmaskColumn))
    expands = True

    def formats(self, threads: int) -> list[RowFormat]:
        return [BitmaskColumns(threads=threads, guided=self.cpu.lanes < 16)]

    def arrays(self, layer: Linear, format: BitmaskColumns) -> dict[str, np.ndarray]:
        return super().arrays(layer, format) | ({"table": expansion_table()} if format.guided else {})


class CscRows(RowMethod):
    path = staticmethod(paths.csc_path)

    def formats(self, threads: int) -> list[RowFormat]:
        return [Csc(threads=threads, height=height) for height in (1, 4, 8, 16)]

    def work(self, site: Site, format: Csc, tokens: int, density: float = 1.0) -> Work:
        pattern, share = site.pattern, tokens * density
        return edges(pattern, tokens) | {
            "byte": self.bytes(site, format) * min(share, 1),
            "scatter": share * format.blocks(pattern) * math.ceil(format.height / self.cpu.lanes),
            "scattered_column": share * pattern.columns * format.bands(pattern.rows, pattern.nonzeros),
        }


class SellRows(RowMethod):
    path = staticmethod(paths.sell_path)

    def formats(self, threads: int) -> list[RowFormat]:
        return [FewTokenSell(threads=threads)]

    def work(self, site: Site, format: FewTokenSell, tokens: int, density: float = 1.0) -> Work:
        pattern, width = site.pattern, 1 if tokens == 1 else NARROW if tokens <= NARROW else WIDE
        steps = pattern.nonzeros * math.ceil(tokens / width)
        return edges(pattern, tokens) | {
            "byte": self.bytes(site, format),
            f"gather_{width}": steps,
            "far_gather": steps * max(1 - self.cpu.l1_bytes / (4 * width * max(pattern.columns, 1)), 0),
            "gathered_row": tokens * pattern.rows,
        }


class SwitchedRows(RowMethod):
    path = staticmethod(paths.switched_path)

    def formats(self, threads: int) -> list[RowFormat]:
        return [CscOrSell(threads=threads)]

    def candidates(self, site: Site) -> list[RowFormat]:
        switches = site.rectified and site.tokens == 1
        return [format for format in self.formats(site.threads) if switches or site.names(format)]

    def work(self, site: Site, format: CscOrSell, tokens: int, density: float = 1.0) -> Work:
        if tokens == 1 and density <= SWITCH_DENSITY:
            return CscRows(self.cpu).work(site, Csc(), tokens, density)
        return SellRows(self.cpu).work(site, FewTokenSell(tallest=format.tallest), tokens, density)


def lower_chain(cpu: Cpu, lowering: Lowering, var: Var) -> None:
    graph = lowering.graph
    if chain := graph.spec(var, Chain):
        kernel, constants = row_chain(chain.epilogue, int(ir.shape_of(var)[-1]), cpu)
        bind_kernel(graph, var, kernel, [*graph.arguments(var), *map(ir.constant, constants), tokens_of(var)])


def edges(pattern: Pattern, tokens: int) -> dict[str, float]:
    return {"call": 1, "row_input": tokens * pattern.columns, "row_output": tokens * pattern.rows}
