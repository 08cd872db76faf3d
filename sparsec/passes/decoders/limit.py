"""The longest context that a decoder's tables have a row for."""

import tvm
from tvm import relax

from sparsec import ir
from sparsec.passes.graph import Graph

_COUNTING = (
    *ir.VIEWS,
    *("arange", "cumsum", "sum", "add", "subtract", "multiply", "maximum", "where", "equal"),
    *("astype", "broadcast_to", "strided_slice", "call_tir"),
)


def context_limit(module: tvm.IRModule, tokens: int) -> int | None:
    """Such a table is a constant that is read at a count, which does not depend on the input `tokens`' values."""
    main = module["main"]
    counts = {parameter for at, parameter in enumerate(main.params) if at != tokens}
    rows = []
    for block in main.body.blocks:
        graph = Graph(block, set(), {})
        for var in graph:
            value, operator = graph.value(var), graph.operator(var)
            if operator in _COUNTING and counts.issuperset(_tensors_read(value)):
                counts.add(var)
            elif operator == "take" and graph.attributes(var).axis == 0 and graph.arguments(var)[1] in counts:
                table = ir.array_of(graph.arguments(var)[0])
                rows += [len(table)] if table is not None and table.ndim == 2 else []
    return min(rows, default=None)


def _tensors_read(value: relax.Expr) -> list[relax.Var]:
    return [var for var in relax.analysis.free_vars(value) if isinstance(var.ty, relax.TensorType)]
