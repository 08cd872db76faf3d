"""Spell out, as plain operators, the roundings that no kernel has taken."""

from collections.abc import Callable
from typing import TypeAlias

import tvm
from tvm import relax

from sparsec import ir
from sparsec.ops.quantised import FakeQuantise, IntegerLayer
from sparsec.passes.graph import Graph, Var, graph_pass
from sparsec.passes.simplify.find_integer_layers import only_feeds

Emit: TypeAlias = Callable[[relax.Expr], relax.Expr]


def expand_fake_quantise() -> tvm.transform.Pass:
    """An integer layer that was given a floating-point kernel gets its rounding back in front of it."""

    def rewrite(graph: Graph) -> None:
        for var, rounding in graph.each(FakeQuantise):
            source = graph.arguments(var)[0]
            idle = rounding.known or (rounding.grid and only_feeds(graph, var, IntegerLayer, rounding))
            graph.replace(var, source if idle else _rounded(graph, source, rounding, var))
        shared: dict[tuple[relax.Expr, FakeQuantise], relax.Expr] = {}
        for var, layer in graph.each(IntegerLayer):
            if not (layer.method and layer.method.rounds_input):
                source, *operands = graph.arguments(var)
                if (key := (source, layer.rounding)) not in shared:
                    shared[key] = graph.emit(_rounded(graph, source, layer.rounding, var), var)
                graph.respecify(var, layer, [shared[key], *operands])

    passes = [graph_pass("ExpandRoundings", rewrite), relax.transform.CanonicalizeBindings()]
    return tvm.transform.Sequential(passes, name="ExpandRoundings")


def _rounded(graph: Graph, x: relax.Expr, rounding: FakeQuantise, before: Var) -> relax.Expr:
    def emit(value: relax.Expr) -> relax.Expr:
        return graph.emit(value, before)

    op = relax.op
    if grid := rounding.grid:
        scale, low, high = map(ir.number, (grid.scale, -grid.zero_point, 255 - grid.zero_point))
    else:
        scale, low = _fitted(emit, x)
        high = emit(op.add(low, ir.number(255)))
    steps = emit(op.round(emit(op.divide(x, scale))))
    return op.multiply(emit(op.minimum(emit(op.maximum(steps, low)), high)), scale)


def _fitted(emit: Emit, x: relax.Expr) -> tuple[relax.Expr, relax.Expr]:
    """DynamicQuantizeLinear's scale, and its least value in steps."""
    op = relax.op
    low, high = emit(op.minimum(emit(op.min(x)), ir.number(0))), emit(op.maximum(emit(op.max(x)), ir.number(0)))
    spread = emit(op.divide(emit(op.subtract(high, low)), ir.number(255)))
    scale = emit(op.where(emit(op.greater(high, low)), spread, ir.number(1)))
    return scale, emit(op.round(emit(op.divide(low, scale))))
