"""Import a model that has been read into Relax."""

import tvm
from tvm import relax

from sparsec import ir
from sparsec.errors import ModelError, UnsupportedError
from sparsec.frontend.onnx import functions, signature
from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.scope import Scope, live_nodes
from sparsec.frontend.onnx.source import Port, Source
from sparsec.frontend.onnx.values import HALVES, TensorList, Value, dtype_of, held
from sparsec.options import Options


def import_model(source: Source, options: Options) -> tvm.IRModule:
    """`main` takes the file's inputs in order and returns a tuple of its outputs.

    Every tensor has a static rank and a fixed or symbolic shape. A product's constant operand is a `StoredWeight`.
    Half-precision tensors are float32 between the function's edges.
    """
    names = [port.name for port in source.outputs]
    functions.check_supported(live_nodes(source.nodes, names).values(), source.opsets)
    graph = Graph()
    parameters = signature.parameters(source.inputs, options.input_shapes, graph.facts)
    for port in source.outputs:
        signature.check_dtype(port, "Output")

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
