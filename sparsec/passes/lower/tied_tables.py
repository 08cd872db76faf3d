"""Store tied embeddings once: a table that equals a layer's weight is read from that layer's packed form."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tvm import relax

from sparsec import ir
from sparsec.ops import Linear
from sparsec.passes.graph import Graph, Var, block_pass
from sparsec.passes.lower.kernel_calls import bind_kernel
from sparsec.passes.shapes import is_float_tensor, tokens_of

_ARITHMETIC: dict[str | None, Callable[..., np.ndarray]] = {"subtract": np.subtract, "multiply": np.multiply}
_ROWS_AT_ONCE = 2048


@block_pass
def share_tied_tables(graph: Graph) -> None:
    dense = [
        layer for _, layer in graph.each(Linear) if layer.layout == "rows" and layer.format and layer.format.is_dense
    ]
    for var in graph if dense else ():
        if graph.operator(var) == "take" and (table := _table(graph, var)) is not None:
            able = [layer for layer in dense if layer.weight.shape == table.shape]
            pairs = ((rows, layer) for rows in reversed(list(_decodings(graph, var))) for layer in able)
            if found := next((pair for pair in pairs if _is_tied(graph, var, *pair)), None):
                _look_up(graph, var, *found)


def _table(graph: Graph, take: Var) -> np.ndarray | None:
    attributes = graph.attributes(take)
    return ir.array_of(graph.arguments(take)[0]) if attributes.axis == 0 and attributes.mode == "fast" else None


def _decodings(graph: Graph, var: Var | None) -> Iterator[Var]:
    """The rows that were read, at each stage of being widened and scaled."""
    while var is not None and graph.operator(var) in ("take", "astype", *_ARITHMETIC):
        if is_float_tensor(var):
            yield var
        var = graph.only_user(var)


def _is_tied(graph: Graph, take: Var, rows: Var, layer: Linear) -> bool:
    indices, (count, _) = graph.arguments(take)[1], layer.weight.shape
    for first in range(0, count, _ROWS_AT_ONCE):
        part = slice(first, first + _ROWS_AT_ONCE)
        values = _evaluate(graph, rows, indices, part)
        if values is None or not np.array_equal(values, layer.weight.dense_rows(part)):
            return False
    return True


def _evaluate(graph: Graph, var: relax.Expr, indices: relax.Expr, part: slice) -> np.ndarray | None:
    """As [row][feature], if the indices were these rows. None if it depends on anything else."""
    if (constant := ir.array_of(var)) is not None:
        return constant.reshape(-1) if constant.size in constant.shape[-1:] or constant.size == 1 else None
    if (operator := graph.operator(var)) not in ("take", "astype", *_ARITHMETIC):
        return None
    if operator == "take" and graph.arguments(var)[1].same_as(indices):
        table = _table(graph, var)
        return table[part] if table is not None and table.ndim == 2 else None
    values = [_evaluate(graph, argument, indices, part) for argument in graph.arguments(var)]
    if len(known := [value for value in values if value is not None]) < len(values):
        return None
    if operator == "take":
        return known[0][..., known[1]] if graph.attributes(var).axis == var.ty.ndim - 1 else None
    return known[0].astype(ir.dtype_of(var)) if operator == "astype" else _ARITHMETIC[operator](*known)


def _look_up(graph: Graph, take: Var, rows: Var, layer: Any) -> None:
    """Equal constants are written once. Taking from a count checks the indices, as taking from the table did."""
    numbers = ir.constant(np.arange(layer.weight.shape[0], dtype=np.int32))
    checked = graph.emit(relax.op.take(numbers, graph.arguments(take)[1], 0, "fast"), rows, take.name)
    kernel, arguments = layer.method.look_up(layer)
    bind_kernel(graph, rows, kernel, [checked, *arguments, tokens_of(rows)])
