"""Find where each layer's zeros are."""

from dataclasses import replace

import tvm

from sparsec import ir
from sparsec.ops import Layer
from sparsec.passes.graph import Graph, graph_pass
from sparsec.sparsity.pattern import find_pattern


def detect_sparsity() -> tvm.transform.Pass:
    def rewrite(graph: Graph) -> None:
        for var in graph:
            if (layer := graph.spec(var, Layer)) and not layer.pattern:
                detected = replace(layer, pattern=find_pattern(layer.weight))
                graph.replace(var, ir.call(detected, graph.arguments(var), var.ty))

    return graph_pass("DetectSparsity", rewrite)
