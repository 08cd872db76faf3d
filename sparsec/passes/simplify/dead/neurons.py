"""Dead neurons between linear layers."""

import math

import numpy as np

from sparsec.passes.graph import Graph, Var
from sparsec.passes.simplify.dead.layers import feed, find_consumers, find_producer, unread
from sparsec.sparsity.pattern import find_pattern


def remove_neurons(graph: Graph, var: Var, multiple: int) -> bool:
    consumers = find_consumers(graph, var)
    producer = find_producer(graph, var, list(consumers)) if consumers else None
    if not producer or not producer.var.same_as(var):
        return False
    constants = producer.constants()
    dead = ~np.isnan(constants) | unread(consumers)
    if not dead.any():
        return False
    # Taking single features out would break up the blocks and N:M groups of the others.
    heights = [find_pattern(layer.weight).grain[0] for layer in producer.layers()]
    grain = math.lcm(*heights, *(find_pattern(layer.weight).grain[1] for layer in consumers.values()))
    kept = np.repeat(np.logical_or.reduceat(~dead, np.arange(0, len(dead), grain)), grain)[: len(dead)]
    kept[:grain] |= not kept.any()
    kept[np.flatnonzero(~kept)[: -kept.sum() % multiple]] = True
    if kept.all():
        return False
    feed(graph, consumers, producer.keeping(graph, kept, "neurons"), kept, constants, "neurons")
    return True
