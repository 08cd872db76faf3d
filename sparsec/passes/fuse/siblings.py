"""Compute layers that read the same input, such as query, key and value, in one kernel."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy.sparse
from tvm import relax

from sparsec import ir
from sparsec.epilogues import Bias
from sparsec.ops import Chain, Linear
from sparsec.passes.graph import Graph, Var, block_pass
from sparsec.passes.shapes import float_tensor, readers, ungrouped
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.quantised import QuantisedMatrix


@block_pass
def merge_siblings(graph: Graph) -> None:
    families: dict[object, list[tuple[Var, Linear]]] = defaultdict(list)
    for var, layer in graph.each(Linear):
        if _can_merge(graph, var, layer):
            source = ungrouped(graph, graph.arguments(var)[0])
            group = layer.weight.group if isinstance(layer.weight, QuantisedMatrix) else None
            families[source, layer.format, layer.second_copy, layer.stored, group].append((var, layer))
    for family in families.values():
        if len(family) > 1:
            _merge(graph, *zip(*family, strict=True))


def _can_merge(graph: Graph, var: Var, layer: Linear) -> bool:
    """A layer that reads the result needs whole panels, and so would pay for a copy."""
    in_panels = type(layer) is Linear and layer.layout != "rows"
    feeds_layer = any(graph.spec(reader, Linear) or graph.spec(reader, Chain) for reader in readers(graph, var))
    return in_panels and not feeds_layer and all(isinstance(step, Bias) for step in layer.epilogue)


def _merge(graph: Graph, variables: Sequence[Var], layers: Sequence[Linear]) -> None:
    first, sizes = layers[0], [layer.weight.shape[0] for layer in layers]
    biases = [
        sum((step.constants[0] for step in layer.epilogue), np.zeros(size, np.float32))
        for layer, size in zip(layers, sizes, strict=True)
    ]
    merged = replace(
        first,
        weight=_stacked([layer.weight for layer in layers]),
        epilogue=(Bias(np.concatenate(biases)),),
        merged=tuple(name for layer in layers for name in layer.names)[1:],
    )
    leading = ir.shape_of(variables[0])[:-1]
    call = ir.call(merged, graph.arguments(variables[0]), float_tensor(*leading, sum(sizes)))
    whole, start = graph.emit(call, variables[0]), 0
    for var, size in zip(variables, sizes, strict=True):
        part = graph.emit(relax.op.strided_slice(whole, [len(leading)], [start], [start + size], [1]), var)
        graph.replace(var, relax.op.reshape(part, ir.shape_of(var)))
        start += size


def _stacked(weights: Sequence[Matrix]) -> Matrix:
    quantised = [weight for weight in weights if isinstance(weight, QuantisedMatrix)]
    if len(quantised) == len(weights):
        levels, scales = zip(*((weight.levels, weight.scales) for weight in quantised), strict=True)
        return QuantisedMatrix(np.concatenate(levels), np.concatenate(scales), quantised[0].group)
    if min(weight.sparsity for weight in weights) < 0.5:
        return Matrix(np.concatenate([weight.dense() for weight in weights]))
    return Matrix(scipy.sparse.vstack([weight.csr for weight in weights], format="csr"))
