"""A product's constant operand stays where the file has it, and carries its node's name into Relax."""

from collections.abc import Sequence

from tvm import relax

from sparsec import ir
from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.values import DTYPES, Value, dtype_of, is_constant
from sparsec.ops.weights import StoredWeight


def is_weight(value: Value) -> bool:
    return is_constant(value) and dtype_of(value) in DTYPES and 0 not in value.shape


def stored(
    node: Node, index: int, values: Value, scale: float = 1.0, shape: Sequence[int] = (), operator: str = ""
) -> relax.Expr:
    """The values derive from the node's input of this index. Those of a `Matrix` come with their shape."""
    name = node.proto.name or node.scope.stored_name(node.proto.input[index])
    kind = relax.TensorType(list(map(int, shape or values.shape)), "float32" if shape else dtype_of(values))
    return node.graph.emit(ir.call(StoredWeight(values, name, operator or node.type, node.position, scale), [], kind))


def is_stored(graph: Graph, value: Value) -> bool:
    return isinstance(value, relax.Var) and bool(ir.spec_of(graph.builder.lookup_binding(value), StoredWeight))


def is_gathered(graph: Graph, value: Value) -> bool:
    """From a stack of matrices."""
    call = graph.builder.lookup_binding(value) if isinstance(value, relax.Var) else None
    return call is not None and ir.operator_name(call) in ("take", "gather_nd") and is_stored(graph, call.args[0])
