"""Inputs that arrive as sparse matrices. They are never made dense, so only matrix products may read them."""

from dataclasses import replace

import tvm
from tvm import relax

from sparsec import ir
from sparsec.errors import OptionError
from sparsec.ops import Linear, SparseProduct
from sparsec.options import Options
from sparsec.passes.graph import Graph, Var, graph_pass, module_pass
from sparsec.passes.shapes import is_float_tensor, is_view, same_shape


@module_pass
def mark_sparse_inputs(module: tvm.IRModule, options: Options) -> tvm.IRModule:
    inputs = [_parameter(module["main"], name) for name in dict.fromkeys(options.sparse_inputs)]

    def rewrite(graph: Graph) -> None:
        for x in inputs:
            for var in _products(graph, x, x.name):
                layer = graph.spec(var, Linear)
                spec = replace(layer, sparse_input=True) if layer else SparseProduct()
                graph.respecify(var, spec, [x, *graph.arguments(var)[1:]])

    return graph_pass("MarkSparseInputs", rewrite)(module) if inputs else module


def _parameter(main: relax.Function, name: str) -> Var:
    parameters = {parameter.name: parameter for parameter in main.params}
    if name not in parameters:
        raise OptionError(f"sparse_inputs names {name!r}, but the model's inputs are {list(parameters)}")
    x = parameters[name]
    if not is_float_tensor(x) or x.ty.ndim != 2:
        raise OptionError(f"the sparse input {name!r} must be a float32 matrix; it is {x.ty.ndim}-D {ir.dtype_of(x)}")
    if any(x.same_as(value) for value in relax.analysis.free_vars(main.body.body)):
        raise _refusal(name, "the model's outputs")
    return x


def _products(graph: Graph, x: Var, name: str) -> list[Var]:
    found = []
    for user in graph.users(x):
        if _is_same_matrix(graph, user, x) and graph.is_read_only_by(user, graph.users(user)):
            found += _products(graph, user, name)
        elif _multiplies(graph, user, x):
            found.append(user)
        elif graph.operator(user) != "shape_of":
            raise _refusal(name, _described(graph, user))
    return found


def _is_same_matrix(graph: Graph, user: Var, x: Var) -> bool:
    """A view of the same shape, or a check of its sizes."""
    return graph.value(user) is None or (is_view(graph, user) and same_shape(ir.shape_of(user), ir.shape_of(x)))


def _multiplies(graph: Graph, user: Var, x: Var) -> bool:
    is_matmul = graph.operator(user) == "matmul" and graph.arguments(user)[1].ty.ndim == 2
    if not is_matmul and type(graph.spec(user, Linear)) is not Linear:
        return False
    return not any(x.same_as(argument) for argument in graph.arguments(user)[1:])


def _described(graph: Graph, user: Var) -> str:
    if isinstance(graph.value(user), relax.If):
        return "an If"
    return "another kind of step" if graph.spec(user, object) else graph.operator(user) or "the model's outputs"


def _refusal(name: str, reader: str) -> OptionError:
    return OptionError(
        f"the sparse input {name!r} can only be the left side of a MatMul or Gemm with a matrix, but it is also read "
        f"by {reader}; do that step before the model, or leave {name!r} out of sparse_inputs"
    )
