"""Change nodes in the copy of a model that onnxruntime is given."""

from collections.abc import Callable, Sequence

import onnx

from sparsec.frontend.onnx.reading.order import all_nodes, subgraphs


def graphs_of(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    """Each before those inside it."""
    return [model.graph, *(graph for node in all_nodes(model.graph.node) for graph in subgraphs(node))]


def replace_nodes(model: onnx.ModelProto, replacement: Callable[[onnx.NodeProto], Sequence[onnx.NodeProto]]) -> None:
    for graph in reversed(graphs_of(model)):  # inner ones first, as an outer one's nodes are copied
        rebuilt = onnx.GraphProto(node=[new for node in graph.node for new in replacement(node)])
        del graph.node[:]
        graph.node.extend(rebuilt.node)
