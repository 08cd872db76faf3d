"""Compute a decoder's logits only for as many of the last positions as the caller wants."""

import tvm
from tvm import relax, tirx

from sparsec import ir
from sparsec.ops import Chain, Linear
from sparsec.ops.cache import Wanted
from sparsec.ops.quantised import FakeQuantise
from sparsec.passes.decoders.appends import results_of
from sparsec.passes.graph import Graph, Var, module_pass
from sparsec.passes.shapes import only_regroups_tokens
from sparsec.passes.tokenwise import rebuilt, tensors_of

_ELEMENTWISE = ("astype", "tanh", "add", "subtract", "multiply", "divide", "maximum", "minimum")


@module_pass
def last_logits(module: tvm.IRModule, position: int) -> tvm.IRModule:
    """`position` is that of the logits among the outputs. Their type changes, so the function is built anew."""
    main = module["main"]
    graph = Graph(main.body.blocks[-1], {main.body.body}, {})
    if not (results := results_of(graph)) or not (steps := _head(graph, results[1][position])):
        return module
    builder, outputs = relax.BlockBuilder(), results[1]
    builder._begin_dataflow_block()
    outputs[position] = _for_last_positions(graph, steps, builder)
    result = builder.emit_output(relax.Tuple(outputs))
    block = relax.DataflowBlock([*main.body.blocks[-1].bindings[:-1], *builder._end_block().bindings])
    body = relax.SeqExpr([*main.body.blocks[:-1], block], result)
    changed = module.clone()
    changed["main"] = relax.Function(main.params, body, relax.AnyType(), main.is_pure, main.attrs)
    return relax.transform.DeadCodeElimination()(relax.transform.Normalize()(changed))


def _head(graph: Graph, logits: relax.Expr) -> list[Var]:
    """From the last layer to the logits, if each step takes a token by itself."""
    steps, var = [], logits
    while logits.ty.ndim == 3 and isinstance(graph.value(var), relax.Call):
        steps.append(var)
        sources = [tensor for tensor in graph.arguments(var) if isinstance(tensor, relax.Var)]
        constants = [array for tensor in graph.arguments(var) if (array := ir.array_of(tensor)) is not None]
        if len(sources) != 1 or any(array.size != array.shape[-1] for array in constants if array.ndim):
            break
        if graph.spec(var, Linear):
            return steps[::-1]
        is_step = graph.spec(var, Chain) or graph.spec(var, FakeQuantise) or graph.operator(var) in _ELEMENTWISE
        if not (is_step or only_regroups_tokens(graph, var)):
            break
        var = sources[0]
    return []


def _for_last_positions(graph: Graph, steps: list[Var], builder: relax.BlockBuilder) -> relax.Expr:
    (batch, tokens, _), source, wanted = ir.shape_of(steps[-1]), graph.arguments(steps[0])[0], tirx.Var("last", "int64")
    sizes = builder.emit(ir.call(Wanted(), [relax.ShapeExpr([tokens])], relax.ShapeType(ndim=1)))
    builder.match_cast(sizes, relax.ShapeType([wanted]))
    value = builder.emit(relax.op.reshape(source, [batch, tokens, ir.shape_of(source)[-1]]))
    value = builder.emit(relax.op.strided_slice(value, [1], [tokens - wanted], [tokens], [1], assume_inbound=True))
    for step in (step for step in steps if not only_regroups_tokens(graph, step)):
        tensors = [value if isinstance(tensor, relax.Var) else tensor for tensor in tensors_of(graph, step)]
        value = builder.emit(rebuilt(graph, step, tensors, [batch, wanted, ir.shape_of(step)[-1]]), step.name)
    return value
