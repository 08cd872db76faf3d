"""Move the roundings around a product of two activations, such as attention's, out to the layers beside it.

Those of the operands go back past the splitting of heads, where they join a layer's epilogue. That of the result goes
on past the joining of heads, where the next layer rounds anyway.
"""

from dataclasses import replace

import tvm
from tvm import relax

from sparsec import ir
from sparsec.ops.quantised import FakeQuantise, Quantisation
from sparsec.passes.fuse.attention.movement import scaled_source
from sparsec.passes.graph import Graph, Var, graph_pass
from sparsec.passes.shapes import is_view


def move_fake_quantise() -> tvm.transform.Pass:
    def rewrite(graph: Graph) -> None:
        for var, rounding in graph.each(FakeQuantise):
            if rounding.grid and graph.only_user(var) is not None:
                if graph.operator(graph.arguments(var)[0]) == "matmul":
                    _sink(graph, var, rounding)
                elif _is_multiplied(graph, var):
                    _hoist(graph, var, rounding.grid)

    passes = [graph_pass("MoveRoundings", rewrite), relax.transform.CanonicalizeBindings()]
    return tvm.transform.Sequential(passes, name="MoveRoundings")


def _moves(graph: Graph, var: relax.Expr) -> bool:
    return is_view(graph, var) or graph.operator(var) == "permute_dims"


def _is_multiplied(graph: Graph, var: Var) -> bool:
    user = graph.only_user(var)
    while user is not None and (_moves(graph, user) or scaled_source(graph, user) or graph.spec(user, FakeQuantise)):
        user = graph.only_user(user)
    return graph.operator(user) == "matmul"


def _hoist(graph: Graph, var: Var, grid: Quantisation) -> None:
    place, (source,) = var, graph.arguments(var)
    while graph.only_user(source) is not None:
        if scaling := scaled_source(graph, source):
            place, source, grid = source, scaling[0], replace(grid, scale=grid.scale / scaling[1])
        elif _moves(graph, source):
            place, source = source, graph.arguments(source)[0]
        else:
            break
    if not place.same_as(var):
        early, call = graph.emit(ir.call(FakeQuantise(grid), [source], source.ty), place), graph.value(place)
        assert call is not None
        graph.replace(place, relax.Call(call.op, [early if a.same_as(source) else a for a in call.args], call.attrs))
        graph.replace(var, graph.arguments(var)[0])


def _sink(graph: Graph, var: Var, rounding: FakeQuantise) -> None:
    last = var
    while _moves(graph, user := graph.only_user(last)):
        last = user
    if not last.same_as(var):
        graph.respecify(last, rounding, [graph.emit(graph.value(last), last)])
        graph.replace(var, graph.arguments(var)[0])
