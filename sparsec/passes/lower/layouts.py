"""Keep activations in token panels wherever operators can take them.

Each such operator is wrapped in conversions, and a conversion that undoes the one before it is never emitted. What
remains stands at the edges of the graph and around operators that need rows.
"""

from collections.abc import Sequence
from dataclasses import replace

import tvm
from tvm import relax

from sparsec import ir
from sparsec.ops import Chain, Linear
from sparsec.ops.attention import Attention, Heads, PlacedAttention
from sparsec.ops.panels import FromPanels, InPanels, ToPanels
from sparsec.passes.graph import Graph, Var, graph_pass
from sparsec.passes.shapes import float_tensor, readers, tokens_of, ungrouped
from sparsec.passes.slices import sliced_axis
from sparsec.schedules.cpu.panels import PANEL


def assign_layouts() -> tvm.transform.Pass:
    return graph_pass("AssignLayouts", lambda graph: _Assignment(graph).run())


class _Assignment:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._converted: dict[relax.Expr, Var] = {}

    def run(self) -> None:
        graph = self._graph
        for var in graph:
            if self._layout(var) == "panels":
                panels = [self._whole_panels(argument, var) for argument in graph.arguments(var)]
                self._compute(var, InPanels(graph.spec(var, object)), [_tokens(var), *panels])
            elif (chain := graph.spec(var, Chain)) and not self._is_among_rows(var):
                parts = [self._panels_behind(x) or (self._whole_panels(x, var), 0) for x in graph.arguments(var)]
                tensors, starts = zip(*parts, strict=True)
                self._compute(var, InPanels(chain, starts), [_tokens(var), *tensors])
            elif attention := graph.spec(var, Attention):
                self._place_attention(var, attention)
            elif (part := sliced_axis(graph, var)) and part.axis == var.ty.ndim - 1:
                if found := self._panels_behind(part.source):
                    self._read(var, found[0], found[1] + part.start)

    def _layout(self, var: relax.Expr) -> str | None:
        layer = self._graph.spec(var, Linear)
        return layer.layout if layer else None

    def _is_among_rows(self, chain: Var) -> bool:
        """Whether converting would serve no neighbour."""
        graph = self._graph
        reads_panels = any(self._panels_behind(argument) for argument in graph.arguments(chain))
        return not reads_panels and not self._feeds_panels(chain)

    def _feeds_panels(self, var: Var) -> bool:
        return any(self._layout(reader) == "panels" for reader in readers(self._graph, var))

    def _place_attention(self, var: Var, attention: Attention) -> None:
        """It reads and writes any layout, so it takes those of its neighbours."""
        arguments = self._graph.arguments(var)
        batch, queries, features = ir.shape_of(var)
        sizes = map(relax.prim_value, (batch, queries, ir.shape_of(arguments[1])[-2]))
        operands = list(attention.operands)
        for at, heads in enumerate(attention.operands):
            if heads.layout == "tokens" and (found := self._panels_behind(arguments[at])):
                arguments[at], stored = found[0], int(ir.shape_of(found[0])[1])
                operands[at] = replace(heads, layout="panels", features=stored, start=heads.start + found[1])
        attention = replace(attention, query=operands[0], key=operands[1], value=operands[2])
        size = attention.value.size
        result = Heads("tokens", attention.query.count, size, int(features), 0, size)
        if self._feeds_panels(var):
            self._compute(var, PlacedAttention(attention, replace(result, layout="panels")), [*sizes, *arguments])
        else:
            self._graph.respecify(var, PlacedAttention(attention, result), [*sizes, *arguments])

    def _compute(self, var: Var, spec: object, arguments: Sequence[relax.Expr]) -> None:
        self._read(var, self._graph.emit(ir.call(spec, arguments, _panel_type(var)), var), 0)

    def _read(self, var: Var, panels: relax.Expr, start: int) -> None:
        self._graph.respecify(var, FromPanels(start), [_tokens(var), panels])

    def _panels_behind(self, tensor: relax.Expr) -> tuple[relax.Expr, int] | None:
        """The panels that it was read from, and its first feature in them."""
        source = ungrouped(self._graph, tensor)
        read = self._graph.spec(source, FromPanels)
        return (self._graph.arguments(source)[1], read.start) if read else None

    def _whole_panels(self, tensor: relax.Expr, reader: Var) -> relax.Expr:
        found = self._panels_behind(tensor)
        if found and ir.shape_of(found[0])[1] == ir.shape_of(tensor)[-1]:
            return found[0]
        source = ungrouped(self._graph, tensor)
        if source not in self._converted:
            spec, given = (InPanels(Chain(()), (found[1],)), found[0]) if found else (ToPanels(), source)
            conversion = ir.call(spec, [_tokens(source), given], _panel_type(source))
            self._converted[source] = self._graph.emit(conversion, reader)
        return self._converted[source]


def _tokens(tensor: relax.Expr) -> relax.Expr:
    return relax.prim_value(tokens_of(tensor))


def _panel_type(tensor: relax.Expr) -> relax.Type:
    return float_tensor((tokens_of(tensor) + PANEL - 1) // PANEL, ir.shape_of(tensor)[-1], PANEL)
