"""Choose a format for each layer, and record why."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache

import numpy as np
import tvm
from tvm import relax, tirx

from sparsec import ir
from sparsec.costs.choice import AnyLayer, choose
from sparsec.costs.cost_model import CACHED_BYTES
from sparsec.costs.grouped import grouped_offers
from sparsec.costs.integer import integer_offers
from sparsec.costs.linear import USUAL_TOKENS, Demand, linear_offers
from sparsec.epilogues import Activation
from sparsec.formats.narrow import VALUE_BYTES
from sparsec.hardware import Cpu
from sparsec.offers import Offer
from sparsec.ops import Chain, Layer, Linear
from sparsec.ops.loops import LoopSteps
from sparsec.ops.quantised import IntegerLinear
from sparsec.options import Options
from sparsec.passes.graph import Graph, Var, graph_pass
from sparsec.passes.shapes import is_float_tensor, same_size, tokens_of, ungrouped
from sparsec.sparsity.quantised import QuantisedMatrix

Bids = tuple[Iterable[Offer], int]  # and the number of tokens or pixels that they were made for


def selection_pass(
    name: str, kind: type[AnyLayer], bid: Callable[[Graph, Var, AnyLayer], Bids | None], options: Options
) -> tvm.transform.Pass:
    """Give each layer of this kind that has no format yet the best of its offers. `bid` may decline a layer."""

    def rewrite(graph: Graph) -> None:
        for var in graph:
            if (layer := graph.spec(var, kind)) and not layer.format and (bids := bid(graph, var, layer)):
                graph.replace(var, ir.call(choose(layer, *bids, options), graph.arguments(var), var.ty))

    return graph_pass(name, rewrite)


def select_formats(options: Options, cpu: Cpu) -> tvm.transform.Pass:
    """For the linear layers that no earlier pass has claimed."""

    @lru_cache(maxsize=1)
    def fits_in_cache(graph: Graph) -> bool:
        layers = [layer for var in graph if (layer := graph.spec(var, Layer))]
        return sum(layer.weight.size * VALUE_BYTES[layer.stored] for layer in layers) <= CACHED_BYTES

    def bid(graph: Graph, var: Var, layer: Linear) -> Bids:
        demand = replace(_demand(graph, var), cached=fits_in_cache(graph))
        offers = integer_offers if isinstance(layer, IntegerLinear) else linear_offers
        offers = grouped_offers if isinstance(layer.weight, QuantisedMatrix) else offers
        return offers(layer, demand, options, cpu), demand.tokens

    return selection_pass("SelectFormats", Linear, bid, options)


def _demand(graph: Graph, var: Var) -> Demand:
    tokens, rectified = tokens_of(var), is_rectified(graph, graph.arguments(var)[0])
    if isinstance(tokens, int):
        return Demand(tokens, rectified=rectified)
    inputs = [tensor for tensor in graph.inputs() if isinstance(tensor.ty, relax.TensorType) and tensor.ty.shape]
    if any(graph.spec(user, LoopSteps) for tensor in graph.inputs() for user in graph.users(tensor)):
        return Demand(4, "generation", rectified)  # a step of a loop sees one token of each sequence
    if sum(map(_is_cache, inputs)) >= 2:
        return Demand(USUAL_TOKENS, "generation", rectified)
    batches = [ir.shape_of(tensor)[0] for tensor in inputs if tensor.ty.ndim]
    return Demand(USUAL_TOKENS, "batch" if any(same_size(tokens, size) for size in batches) else "sequence", rectified)


def _is_cache(tensor: Var) -> bool:
    """Keys or values of earlier tokens: [batch, heads, any number, size]."""
    shape = ir.shape_of(tensor)
    return is_float_tensor(tensor) and len(shape) == 4 and isinstance(shape[2], tirx.Expr) and isinstance(shape[3], int)


def is_rectified(graph: Graph, tensor: relax.Expr) -> bool:
    """Whether it comes from a ReLU, possibly through a gate."""
    source = ungrouped(graph, tensor)
    producer = graph.spec(source, Layer) or graph.spec(source, Chain)
    if not producer:
        return graph.operator(source) == "nn.relu"
    steps = [step for step in producer.epilogue if step.name != "gate"]
    last = steps[-1] if steps else None
    return isinstance(last, Activation) and not last.evaluate(np.array(-1.0))
