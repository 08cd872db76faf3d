"""Find where each layer's zeros are."""

from dataclasses import replace

from sparsec.ops import Layer
from sparsec.passes.graph import Graph, block_pass
from sparsec.sparsity.pattern import find_pattern


@block_pass
def detect_sparsity(graph: Graph) -> None:
    for var, layer in graph.each(Layer):
        if not layer.pattern:
            detected = replace(layer, pattern=find_pattern(layer.weight))
            graph.respecify(var, detected)
