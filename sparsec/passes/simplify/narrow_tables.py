"""Store embedding tables in fewer bits, and widen only the rows that are read."""

from functools import cache

import numpy as np
from tvm import relax

from sparsec import ir
from sparsec.options import Options
from sparsec.passes.graph import Graph, block_pass
from sparsec.passes.simplify.narrow_weights import rounded
from sparsec.schedules.cpu.encodings.widened import Widened
from sparsec.sparsity.matrix import Matrix

_SMALLEST = 1 << 12  # values


@block_pass
def narrow_tables(graph: Graph, options: Options) -> None:
    """As the user asked, or else to a half-precision type that holds every value, as that of an fp16 file does."""
    narrow = cache(_narrow)
    for var in graph:
        if graph.operator(var) != "take" or graph.attributes(var).axis != 0:
            continue
        table, indices = graph.arguments(var)
        if found := narrow(table, options.weights):
            mode = graph.attributes(var).mode
            rows, *scales = (graph.emit(relax.op.take(part, indices, 0, mode), var) for part in found)
            wide = relax.op.astype(rows, "float32")
            graph.replace(var, relax.op.multiply(graph.emit(wide, var), scales[0]) if scales else wide)


def _narrow(table: relax.Expr, asked: str | None) -> list[relax.Expr]:
    """The table and, for int8, a column of scales. Nothing if it stays as it is."""
    values = ir.array_of(table)
    if values is None or values.dtype != np.float32 or values.ndim != 2 or values.size < _SMALLEST:
        return []
    if asked and (narrow := rounded(Matrix(values), asked)).stored != "float32":
        scales = [] if narrow.scales is None else [narrow.scales[:, None]]
        return [*map(ir.constant, (Widened(narrow.stored).nearest(narrow.weight.dense()), *scales))]
    kind = next((kind for kind in map(Widened, ("float16", "bfloat16")) if kind.holds(values)), None)
    return [ir.constant(kind.nearest(values))] if kind else []
