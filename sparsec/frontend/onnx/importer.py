"""Import a model that has been read into Relax."""

import itertools
from collections import deque
from collections.abc import Iterator

import tvm
from tvm import relax

from sparsec import ir
from sparsec.errors import ModelError, SparsecError, UnsupportedError
from sparsec.frontend.onnx import functions, signature
from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.reading.order import all_nodes
from sparsec.frontend.onnx.scope import Scope, live_nodes
from sparsec.frontend.onnx.sizes import Case
from sparsec.frontend.onnx.source import Port, Source
from sparsec.frontend.onnx.values import HALVES, TensorList, Value, dtype_of, held
from sparsec.options import Options

ASSUMED, FORKED = "sparsec.assumed", "sparsec.forked"  # attributes of the module, from its `Facts`
_FEWEST_ATTEMPTS, _MOST_ATTEMPTS = 8, 64
_MOST_IMPORTED_NODES = 30_000  # over all attempts


def import_model(source: Source, options: Options) -> tvm.IRModule:
    """`main` takes the file's inputs in order and returns a tuple of its outputs.

    Every tensor has a static rank and a fixed or symbolic shape. A product's constant operand is a `StoredWeight`.
    Half-precision tensors are float32 between the function's edges.

    This is the usual program. `programs.general_programs` gives those for the inputs that it refuses.
    """
    functions.check_supported(live_nodes(source.nodes, [port.name for port in source.outputs]).values(), source.opsets)
    for port in source.outputs:
        signature.check_dtype(port, "Output")
    failures = []
    for graph, result in attempts(source, options, general=False):
        if isinstance(result, SparsecError):
            failures.append(result)
        else:
            return result.with_attr(ASSUMED, graph.facts.assumed).with_attr(FORKED, bool(graph.facts.forks))
    raise failures[0]


def attempts(source: Source, options: Options, general: bool) -> Iterator[tuple[Graph, tvm.IRModule | SparsecError]]:
    """An import for each way to decide the ranks that depend on the inputs, the most usual first."""
    waiting = deque([frozenset[str]()])
    nodes = sum(1 for _ in all_nodes(source.nodes))
    for _ in range(min(max(_MOST_IMPORTED_NODES // max(nodes, 1), _FEWEST_ATTEMPTS), _MOST_ATTEMPTS)):
        if not waiting:
            return
        graph = Graph(Case(general, unusual := waiting.popleft()))
        try:
            result = _import(source, options, graph)
        except (ModelError, UnsupportedError) as error:
            result = error
        yield graph, result
        later = itertools.takewhile(lambda name: name not in unusual, reversed(dict.fromkeys(graph.facts.forks)))
        waiting.extend(unusual | {name} for name in reversed(list(later)))


def _import(source: Source, options: Options, graph: Graph) -> tvm.IRModule:
    names = [port.name for port in source.outputs]
    parameters = signature.parameters(source.inputs, options.input_shapes, graph.facts)
    builder = graph.builder
    builder.begin_scope(parameters)
    builder._begin_binding_block()  # a dataflow block cannot hold an If, so the function is cut into those afterwards
    try:
        values = dict(source.constants) | {parameter.name: _widen(graph, parameter) for parameter in parameters}
        results = Scope(graph, source.opsets, values).run(source.nodes, names)
        graph.node_name = "output"
        outputs = relax.Tuple([_output(graph, *pair) for pair in zip(source.outputs, results, strict=True)])
        result = builder.emit(outputs)
    finally:
        block = builder._end_block()
    body = builder.normalize(relax.SeqExpr([block], result))
    builder.end_scope()

    function = relax.Function(parameters, body).with_attr("global_symbol", "main")
    builder.add_func(ir.with_requirements(function, graph.facts.requirements), "main")
    return relax.transform.ConvertToDataflow(min_size=1)(builder.get())


def _widen(graph: Graph, parameter: relax.Var) -> relax.Expr:
    return graph.emit(relax.op.astype(parameter, "float32")) if ir.dtype_of(parameter) in HALVES else parameter


def _output(graph: Graph, port: Port, value: Value) -> relax.Expr:
    if value is None or isinstance(value, TensorList):
        raise UnsupportedError(f"Output {port.name!r} is not a tensor, and a module returns only tensors.")
    tensor = graph.tensor(value)
    if port.dtype and dtype_of(tensor) != held(port.dtype):
        raise ModelError(f"Output {port.name!r} is declared as {port.dtype}, but is computed as {dtype_of(tensor)}.")
    return graph.emit(relax.op.astype(tensor, port.dtype)) if port.dtype in HALVES else tensor
