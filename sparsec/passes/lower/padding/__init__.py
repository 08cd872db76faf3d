"""Padding is sparsity too: run the layers on the tokens that an output needs, and attend within each sequence.

Compiling finds the operators that treat each token by itself, and what reads their results. Which tokens are needed is
worked out at each call, from the values of the masks, so it does not matter how an exporter wrote those.
"""

from collections.abc import Iterator, Mapping

import tvm
from tvm import relax

from sparsec.passes.graph import Graph, Var, graph_pass, graphs_of, module_pass
from sparsec.passes.lower.padding.members import batches_of, find_region, other_attention
from sparsec.passes.lower.padding.packing import pack
from sparsec.passes.lower.padding.region import Obstacle, Region
from sparsec.runtime.manifest import Padding
from sparsec.schedules.cpu.default.library import Builder

Outputs = Mapping[Var, list[int]]  # the outputs that each variable is; a tuple of outputs is none of them


@module_pass
def drop_padding(module: tvm.IRModule, zero_outputs: bool, keep_tokens: Builder) -> tvm.IRModule:
    """With `zero_outputs`, also where an output has a row for each token."""
    outputs = _outputs(module["main"])

    def rewrite(graph: Graph) -> None:
        for region in _regions(graph, outputs, zero_outputs):
            if isinstance(region, Region):
                pack(graph, region, keep_tokens)

    return graph_pass("DropPadding", rewrite)(module)


def padding_of(module: tvm.IRModule, zero_outputs: bool) -> Padding | None:
    """What `drop_padding` will do with a planned module. None if it has no attention that may be masked."""
    outputs = _outputs(module["main"])
    found = [region for graph in graphs_of(module) for region in _regions(graph, outputs, zero_outputs)]
    regions = [region for region in found if isinstance(region, Region)]
    if not regions:
        return Padding(False, str(found[0])) if found else None
    shown = [(way.var, region) for region in regions for way in region.exits if way.kind == "shown"]
    zeroed = sorted({(position, region.axes[var]) for var, region in shown for position in outputs[var]})
    reason = "the outputs of hidden tokens are zero" if zeroed else "no output depends on hidden tokens"
    return Padding(True, reason, tuple(zeroed))


def _regions(graph: Graph, outputs: Outputs, zero_outputs: bool) -> Iterator[Region | Obstacle]:
    batches = list(batches_of(graph))
    if not batches and (other := other_attention(graph)):
        yield other
    for tokens in batches:
        try:
            region = find_region(graph, tokens, outputs, zero_outputs)
        except Obstacle as obstacle:
            yield obstacle
        else:
            if region.exits:
                yield region


def _outputs(main: relax.Function) -> Outputs:
    """Looks into the branches of an If that gives outputs."""
    found: dict[Var, list[int]] = {}
    values: dict[Var, relax.Expr] = {}

    def visit(expr: relax.Expr, position: int | None, field: int | None = None) -> None:
        """`expr`, or that field of it, is the output at this position, or else all the outputs."""
        if isinstance(expr, relax.SeqExpr):
            values.update((binding.var, binding.value) for block in expr.blocks for binding in block.bindings)
            visit(expr.body, position, field)
        elif isinstance(expr, relax.If):
            visit(expr.true_branch, position, field)
            visit(expr.false_branch, position, field)
        elif isinstance(expr, relax.Tuple):
            for at, part in enumerate(expr.fields):
                if field in (None, at):
                    visit(part, at if position is None else position)
        elif isinstance(expr, relax.TupleGetItem):
            visit(expr.tuple_value, position or 0, expr.index)
        elif isinstance(expr, relax.Var):
            found.setdefault(expr, []).extend([position or 0] if isinstance(expr.ty, relax.TensorType) else [])
            if expr in values:
                visit(values[expr], position, field)

    visit(main.body, None)
    return found
