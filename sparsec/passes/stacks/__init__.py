"""Give each matrix of a stacked weight a product of its own, which can then be a layer like any other."""

from sparsec.passes.gates import gate_results
from sparsec.passes.graph import Graph
from sparsec.passes.products import product_at
from sparsec.passes.stacks.batched import BatchedCut
from sparsec.passes.stacks.gathered import GatheredCut


def unstack(graph: Graph) -> None:
    gate_results(graph)
    order = list(graph)
    products = {var: found for var in order if (found := product_at(graph, var)) and found.can_be_unstacked}
    while products:
        kind = GatheredCut if next(iter(products.values())).choice else BatchedCut
        for var in kind(graph, order, products).run():
            products.pop(var, None)
