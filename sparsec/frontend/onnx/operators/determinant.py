"""Det, as Gaussian elimination with row exchanges on all matrices at once."""

import numpy as np
from tvm import te, tirx

from sparsec.errors import ModelError
from sparsec.frontend.onnx import control
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.operators.creation import count_up
from sparsec.frontend.onnx.operators.slicing import row_of
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import equal, expression, product, same, spell_shape
from sparsec.frontend.onnx.terms import Term
from sparsec.frontend.onnx.values import Value
from sparsec.ir import Size


@operator("Det")
def determinant(node: Node) -> Value:
    graph, shape = node.graph, node.shape(0)
    need = f"square matrices, but is given {spell_shape(shape)}"
    if len(shape) < 2:
        raise ModelError(f"needs {need}")
    count, side = graph.settle([product(shape[:-2]), graph.facts.unify(shape[-2], shape[-1], need)])

    def step(number: Size, carried: list[Value]) -> list[Value]:
        so_far, matrices = Term(graph, carried[0]), graph.tensor(carried[1])
        column, here = Term(graph, row_of(graph, matrices, 2, number)), Term.of_size(graph, number, "int64")
        heights = (Term(graph, count_up(graph, side)) >= here).choose(column.apply("abs"), -1)
        chosen = Term(graph, node.convert("ArgMax", heights.value, axis=1))
        pivot = Term(graph, node.convert("GatherElements", column.value, chosen.value, axis=1))
        arguments = matrices, graph.tensor(chosen.value), expression(number)
        remaining = graph.generate("eliminate", [count, side, side], _eliminated, *arguments)
        return [(so_far * chosen.apply("equal", here).choose(pivot, 0 - pivot)).value, remaining]

    ones = graph.broadcast_to(np.ones((), node.dtype(0)), [count, 1])
    if not same(side, 0):
        ones = control.repeat(graph, side, [ones, graph.reshape(node.value(0), [count, side, side])], step)[0]
    return graph.reshape(ones, shape[:-2])


def _eliminated(index: list[tirx.Expr], matrices: te.Tensor, chosen: te.Tensor, step: tirx.Expr) -> tirx.Expr:
    """The step's row takes the place of the chosen one, which is subtracted from each. Earlier rows no longer count."""
    matrix, row, column = index
    best, zero = chosen(matrix, 0), tirx.const(0, matrices.dtype)
    source, pivot = tirx.Select(equal(row, best), step, row), matrices(matrix, best, step)
    factor = tirx.Select(tirx.Or(row <= step, tirx.EQ(pivot, zero)), zero, matrices(matrix, source, step) / pivot)
    return matrices(matrix, source, column) - factor * matrices(matrix, best, column)
