"""Mark the layers that can multiply integers: their weight is quantised, and their input lies on an 8-bit grid."""

from dataclasses import fields

import tvm
from tvm import relax

from sparsec import ir
from sparsec.ops import Convolution, Layer, Linear
from sparsec.ops.quantised import FakeQuantise, IntegerConvolution, IntegerLayer, IntegerLinear
from sparsec.passes.graph import Graph, Var, graph_pass
from sparsec.passes.shapes import is_view, reshaped
from sparsec.sparsity.quantised import QuantisedMatrix

_INTEGER_KINDS: dict[type[Layer], type[IntegerLayer]] = {Linear: IntegerLinear, Convolution: IntegerConvolution}
_PICKING = ("permute_dims", "strided_slice", "take", "nn.max_pool1d", "nn.max_pool2d", "nn.max_pool3d")
_MOST_INPUTS = 2**31 // 255**2  # beyond this, a sum could leave int32


def find_integer_layers() -> tvm.transform.Pass:
    """Roundings that change nothing are dropped, as are those that only linear layers read, which round anyway."""

    def rewrite(graph: Graph) -> None:
        for var, layer in graph.each(Layer):
            if type(layer) in _INTEGER_KINDS:
                _mark(graph, var, layer)
        idle = [var for var in graph if graph.spec(var, FakeQuantise) and _is_idle(graph, var)]
        for var in idle:
            graph.replace(var, graph.arguments(var)[0])

    tidy = relax.transform.CanonicalizeBindings()
    passes = [graph_pass("ShareRoundings", _share_roundings), tidy, graph_pass("MarkIntegerLayers", rewrite), tidy]
    return tvm.transform.Sequential(passes, name="FindIntegerLayers")


def only_feeds(graph: Graph, var: Var, kind: type[IntegerLayer], rounding: FakeQuantise) -> bool:
    """Whether every reader is a layer that rounds it like this."""

    def rounds_it(user: Var) -> bool:
        if layer := graph.spec(user, kind):
            return layer.rounding == rounding and not any(map(var.same_as, graph.arguments(user)[1:]))
        return is_view(graph, user) and only_feeds(graph, user, kind, rounding)

    return graph.is_read_only_by(var, filter(rounds_it, graph.users(var)))


def _share_roundings(graph: Graph) -> None:
    """Some files quantise a tensor once for each of its readers."""
    first: dict[tuple[relax.Expr, FakeQuantise], Var] = {}
    for var, rounding in graph.each(FakeQuantise):
        if not (earlier := first.setdefault((graph.arguments(var)[0], rounding), var)).same_as(var):
            graph.replace(var, earlier)


def _mark(graph: Graph, var: Var, layer: Layer) -> None:
    weight, (source, *operands) = layer.weight, graph.arguments(var)
    found = _rounded_at(graph, source)
    if found is None or not (isinstance(weight, QuantisedMatrix) and weight.per_row) or weight.shape[1] > _MOST_INPUTS:
        return
    rounding = graph.spec(found, FakeQuantise)
    assert rounding
    if rounding.grid is None:  # a grid that is fitted to rounded values may differ from the first
        source = reshaped(graph, graph.arguments(found)[0], ir.shape_of(source), var)
    own = {field.name: getattr(layer, field.name) for field in fields(layer)}
    marked = _INTEGER_KINDS[type(layer)](**own, rounding=FakeQuantise(rounding.grid))
    graph.respecify(var, marked, [source, *operands])


def _rounded_at(graph: Graph, tensor: relax.Expr) -> Var | None:
    """The rounding that all its values have been through."""
    picked = False
    while is_view(graph, tensor) or graph.operator(tensor) in _PICKING:
        tensor, picked = graph.arguments(tensor)[0], picked or not is_view(graph, tensor)
    rounding = graph.spec(tensor, FakeQuantise)
    return tensor if rounding and (rounding.grid or not picked) else None


def _is_idle(graph: Graph, var: Var) -> bool:
    rounding = graph.spec(var, FakeQuantise)
    assert rounding
    if rounding.known or rounding.grid is None:
        return rounding.known
    earlier = _rounded_at(graph, graph.arguments(var)[0])
    repeats = earlier is not None and graph.spec(earlier, FakeQuantise) == rounding
    return repeats or only_feeds(graph, var, IntegerLinear, rounding)
