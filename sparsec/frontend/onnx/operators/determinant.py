"""Det."""

from tvm import relax

from sparsec import ir
from sparsec.errors import ModelError
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import expression, product, spell_shape
from sparsec.frontend.onnx.values import Value, dtype_of
from sparsec.ops.algebra import Determinant


@operator("Det")
def determinant(node: Node) -> Value:
    graph, shape = node.graph, node.shape(0)
    need = f"square matrices, but is given {spell_shape(shape)}"
    if len(shape) < 2:
        raise ModelError(f"needs {need}")
    count, side = graph.settle([product(shape[:-2]), graph.facts.unify(shape[-2], shape[-1], need)])
    matrices = graph.tensor(graph.reshape(node.value(0), [count, side, side]))
    kind = relax.TensorType([expression(count)], dtype_of(matrices))
    return graph.reshape(graph.emit(ir.call(Determinant(), [matrices], kind)), shape[:-2])
