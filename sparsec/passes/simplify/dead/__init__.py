"""Remove the neurons and attention heads that are constant or that nothing reads, leaving smaller layers."""

from sparsec.passes.graph import Graph, block_pass
from sparsec.passes.simplify.dead.heads import remove_heads
from sparsec.passes.simplify.dead.neurons import remove_neurons


@block_pass
def remove_dead(graph: Graph, multiple: int = 1) -> None:
    """The neurons that remain are a multiple of this, if the layer has that many."""
    # One removal can empty more rows of the next layer, and more columns of the one before.
    while sum(remove_neurons(graph, var, multiple) or remove_heads(graph, var) for var in graph):
        pass
