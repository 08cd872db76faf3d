"""Let attention read a query, key or value where it lies in a merged layer's result."""

from dataclasses import replace

from sparsec import ir
from sparsec.ops.attention import Attention
from sparsec.passes.graph import Graph, block_pass
from sparsec.passes.shapes import features_of, reshaped, ungrouped
from sparsec.passes.slices import sliced_axis


@block_pass
def read_heads_in_place(graph: Graph) -> None:
    for var, spec in graph.each(Attention):
        arguments, operands = graph.arguments(var), list(spec.operands)
        for at, heads in enumerate(operands):
            part = sliced_axis(graph, ungrouped(graph, arguments[at])) if heads.layout == "tokens" else None
            if part and part.axis == part.source.ty.ndim - 1 and (features := features_of(part.source)):
                arguments[at] = reshaped(graph, part.source, [*ir.shape_of(arguments[at])[:-1], features], var)
                operands[at] = replace(heads, features=features, start=heads.start + part.start)
        placed = replace(spec, query=operands[0], key=operands[1], value=operands[2])
        graph.respecify(var, placed, arguments)
