"""Put nodes in an order that can run."""

import heapq
from collections.abc import Iterable, Iterator, Sequence

import onnx

from sparsec.errors import ModelError


def describe(node: onnx.NodeProto) -> str:
    return f"the {node.op_type} node {node.name or next(iter(node.output), '')!r}"


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and all that its subgraphs read. Names must be unique across the model."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        yield from (output.name for output in graph.output)
        for inner in graph.node:
            yield from names_read(inner)


def sort(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Keeps the file's order wherever it can run."""
    producer = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs = [{producer[name] for name in names_read(node) if name in producer} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for index, needed in enumerate(needs):
        for earlier in needed:
            readers[earlier].append(index)
    ready = [index for index, needed in enumerate(needs) if not needed]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for reader in readers[index]:
            needs[reader].remove(index)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(nodes):
        cycle = [describe(nodes[index]) for index in _cycle(needs)]
        shown = cycle if len(cycle) <= 5 else [*cycle[:4], f"{len(cycle) - 4} more"]
        raise ModelError(f"the graph has a cycle: {', which needs '.join([*shown, cycle[0]])}")
    return ordered


def _cycle(needs: list[set[int]]) -> list[int]:
    """Every node that is left needs another that is left, so a walk among them comes back on itself."""
    index = next(index for index, needed in enumerate(needs) if needed)
    walk: dict[int, int] = {}
    while index not in walk:
        walk[index] = len(walk)
        index = min(needs[index])
    return list(walk)[walk[index] :]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)
