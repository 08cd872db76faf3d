"""Inputs that arrive as sparse matrices. They are never made dense, so only matrix products may read them."""

from collections.abc import Callable

import tvm
from tvm import relax

from sparsec import ir
from sparsec.costs.choice import choose
from sparsec.costs.cost_model import predict_seconds
from sparsec.costs.linear import USUAL_TOKENS
from sparsec.costs.work import stored_bytes
from sparsec.epilogues.step import step_constants
from sparsec.errors import OptionError
from sparsec.formats.lookup import LOOKUPS, Lookup
from sparsec.formats.narrow import VALUE_BYTES, narrowed
from sparsec.hardware import Cpu
from sparsec.offers import Offer
from sparsec.ops import Linear
from sparsec.options import Options
from sparsec.passes.graph import Graph, Var, graph_pass
from sparsec.passes.lower.kernel_calls import bind_kernel
from sparsec.passes.shapes import is_float_tensor, is_view, same_shape, tokens_of
from sparsec.schedules.cpu.few_tokens.sparse_input import lookup_layer, sparse_matmul

_USUAL_ENTRIES = 100  # in a row of the input


def select_lookups(options: Options, cpu: Cpu) -> tvm.transform.Pass:
    def select(graph: Graph, var: Var, x: Var) -> None:
        if not (layer := graph.spec(var, Linear)):
            return
        pattern, value_bytes, tokens = layer.pattern, VALUE_BYTES[layer.stored], tokens_of(var)
        assert pattern
        tokens = tokens if isinstance(tokens, int) else USUAL_TOKENS
        density = min(_USUAL_ENTRIES / max(pattern.columns, 1), 1)
        offers = [
            Offer(
                format,
                predict_seconds(format, pattern, tokens, cpu, value_bytes, density),
                stored_bytes(format, pattern, value_bytes),
                format.refusal(pattern),
                remark="its input is sparse",
            )
            for format in LOOKUPS
        ]
        graph.replace(var, ir.call(choose(layer, offers, tokens, options), graph.arguments(var), var.ty))

    return _for_each_product("SelectLookups", options, select)


def lower_sparse_inputs(options: Options, cpu: Cpu) -> tvm.transform.Pass:
    def lower(graph: Graph, var: Var, x: Var) -> None:
        others, tokens = graph.arguments(var)[1:], tokens_of(var)
        if not (layer := graph.spec(var, Linear)):
            bind_kernel(graph, var, sparse_matmul(cpu), [x, *others, tokens, ir.shape_of(var)[-1]])
            return
        assert isinstance(layer.format, Lookup)
        *indices, values = layer.format.pack(layer.weight)
        arrays = [*indices, narrowed(values, layer.stored)]
        dtypes = [str(array.dtype) for array in arrays]
        kernel = lookup_layer(layer.format, dtypes, layer.weight.shape[0], layer.epilogue, cpu)
        constants = map(ir.constant, [*step_constants(layer.epilogue), *arrays])
        bind_kernel(graph, var, kernel, [x, *others, *constants, tokens], (layer.origin.name,))

    return _for_each_product("LowerSparseInputs", options, lower)


def _for_each_product(name: str, options: Options, visit: Callable[[Graph, Var, Var], None]) -> tvm.transform.Pass:
    def transform(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        inputs = [_parameter(module["main"], name) for name in dict.fromkeys(options.sparse_inputs)]

        def rewrite(graph: Graph) -> None:
            for x in inputs:
                for product in _products(graph, x, x.name):
                    visit(graph, product, x)

        return graph_pass(name, rewrite)(module) if inputs else module

    return tvm.transform.module_pass(transform, opt_level=0, name=name)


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
