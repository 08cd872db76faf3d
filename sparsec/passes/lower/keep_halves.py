"""Keep tensors in fp16 where that changes no answer: layers and chains read and write either type.

The frontend holds an fp16 model as fp32, with a cast at each end, which would cost a GPU two passes over memory.
"""

import tvm
from tvm import relax

from sparsec import ir
from sparsec.ops import Chain, Layer
from sparsec.passes.graph import Graph, Var, graph_pass
from sparsec.passes.shapes import is_view, reshaped


def keep_halves() -> tvm.transform.Pass:
    def rewrite(graph: Graph) -> None:
        for var in graph:
            if spec := _spec(graph, var):
                arguments = [_unwidened(graph, tensor, var) for tensor in graph.arguments(var)]
                if _is_only_rounded(graph, var):
                    call = ir.call(spec, arguments, relax.TensorType(ir.shape_of(var), "float16"))
                    graph.replace(var, relax.op.astype(graph.emit(call, var), "float32"))
                else:
                    graph.replace(var, ir.call(spec, arguments, var.ty))
            elif graph.operator(var) == "astype" and ir.dtype_of(var) == "float16":
                if ir.dtype_of(source := _unwidened(graph, graph.arguments(var)[0], var)) == "float16":
                    graph.replace(var, source)

    return graph_pass("KeepHalves", rewrite)


def _spec(graph: Graph, var: Var) -> Layer | Chain | None:
    return graph.spec(var, Layer) or graph.spec(var, Chain)


def _unwidened(graph: Graph, tensor: relax.Expr, before: Var) -> relax.Expr:
    """The fp16 tensor that it is a cast of, if there is one."""
    source = tensor
    while is_view(graph, source):
        source = graph.arguments(source)[0]
    if graph.operator(source) != "astype" or ir.dtype_of(graph.arguments(source)[0]) != "float16":
        return tensor
    return reshaped(graph, graph.arguments(source)[0], ir.shape_of(tensor), before)


def _is_only_rounded(graph: Graph, tensor: Var) -> bool:
    """Whether every reader would round it to fp16 first."""

    def rounds(user: Var) -> bool:
        if is_view(graph, user):
            return _is_only_rounded(graph, user)
        if layer := graph.spec(user, Layer):
            is_operand = any(operand.same_as(tensor) for operand in graph.arguments(user)[1:])
            half = layer.method is not None and layer.method.reads_halves(layer.format)
            return half and (not is_operand or layer.origin.dtype == "float16")
        return graph.operator(user) == "astype" and ir.dtype_of(user) == "float16"

    users = graph.users(tensor)
    return graph.is_read_only_by(tensor, users) and all(map(rounds, users))
