"""Keep tensors in fp16 where their readers round them anyway: layers, chains and attention read and write either type.

The frontend holds an fp16 model as fp32, with a cast at each end, which would cost a GPU two passes over memory.
"""

from collections.abc import Iterator
from typing import Literal

from tvm import relax

from sparsec import ir
from sparsec.ops import Chain, Layer
from sparsec.ops.attention import Attention
from sparsec.options import Options
from sparsec.passes.graph import Graph, Var, block_pass
from sparsec.passes.shapes import is_view, reshaped, unviewed

_Use = Literal["rounds", "adds", "needs fp32"]  # "adds" stands for any step of an epilogue
_HEADS = 3  # attention's first arguments, which may be fp16


@block_pass
def keep_halves(graph: Graph, options: Options) -> None:
    """With a lower `precision`, a tensor that a product rounds is rounded for the residual that reads it too."""
    lower = options.precision < 32
    for var in graph:
        attention = graph.spec(var, Attention) if lower else None
        if spec := graph.spec(var, Layer) or graph.spec(var, Chain) or attention:
            arguments = graph.arguments(var)
            either = _HEADS if attention else len(arguments)
            arguments[:either] = [_unwidened(graph, tensor, var) for tensor in arguments[:either]]
            uses = set(_uses(graph, var, lower))
            if uses == {"rounds"} or (lower and uses == {"rounds", "adds"}):
                call = ir.call(spec, arguments, relax.TensorType(ir.shape_of(var), "float16"))
                graph.replace(var, relax.op.astype(graph.emit(call, var), "float32"))
            else:
                graph.respecify(var, spec, arguments)
        elif graph.operator(var) == "astype" and ir.dtype_of(var) == "float16":
            if ir.dtype_of(source := _unwidened(graph, graph.arguments(var)[0], var)) == "float16":
                graph.replace(var, source)


def _unwidened(graph: Graph, tensor: relax.Expr, before: Var) -> relax.Expr:
    """The fp16 tensor that it is a cast of, if there is one."""
    source = unviewed(graph, tensor)
    if graph.operator(source) != "astype" or ir.dtype_of(graph.arguments(source)[0]) != "float16":
        return tensor
    return reshaped(graph, graph.arguments(source)[0], ir.shape_of(tensor), before)


def _uses(graph: Graph, tensor: Var, half_attention: bool) -> Iterator[_Use]:
    users = graph.users(tensor)
    if not graph.is_read_only_by(tensor, users):
        yield "needs fp32"
    for user in users:
        if is_view(graph, user):
            yield from _uses(graph, user, half_attention)
        elif (layer := graph.spec(user, Layer)) and layer.method and layer.method.reads_halves(layer.format):
            yield from (
                "adds" if at and layer.origin.dtype != "float16" else "rounds" for at in _places(graph, user, tensor)
            )
        elif graph.spec(user, Attention) is not None and half_attention and max(_places(graph, user, tensor)) < _HEADS:
            yield "rounds"
        else:
            yield "rounds" if graph.operator(user) == "astype" and ir.dtype_of(user) == "float16" else "needs fp32"


def _places(graph: Graph, user: Var, tensor: Var) -> list[int]:
    return [at for at, argument in enumerate(graph.arguments(user)) if argument.same_as(tensor)]
