"""Lists of axes. Their length is always known, but their entries may be read from a tensor when running."""

from collections.abc import Sequence

from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.node import from_front
from sparsec.frontend.onnx.sizes import Condition, all_of, any_of, choose, equal
from sparsec.ir import Size


def normalised(graph: Graph, axes: Sequence[Size], rank: int) -> list[Size]:
    """Counted from the front."""
    for axis in axes:
        if not isinstance(axis, int):
            graph.facts.require(all_of([axis >= -rank, axis < rank]), f"axes from {-rank} to {rank - 1}")
    return [from_front(axis, rank) if isinstance(axis, int) else graph.settle([axis % rank])[0] for axis in axes]


def flags_of(graph: Graph, axes: Sequence[Size], rank: int) -> list[Condition]:
    """For each axis of a tensor, whether the list names it."""
    axes = normalised(graph, axes, rank)
    flags = [any_of(equal(axis, position) for axis in axes) for position in range(rank)]
    if not all(isinstance(axis, int) for axis in axes):
        graph.facts.require(equal(sum(choose(flag, 1, 0) for flag in flags), len(axes)), "axes that differ")
    return flags


def spread(graph: Graph, axes: Sequence[Size], entries: Sequence[Size], defaults: Sequence[Size]) -> list[Size]:
    """For each axis of a tensor, its entry if the list names it, and otherwise its default."""
    graph.facts.require(len(axes) == len(entries), f"one entry for each of its {len(axes)} axes")
    result = list(defaults)
    for axis, entry in zip(normalised(graph, axes, len(defaults)), entries, strict=True):
        result = [choose(equal(axis, position), entry, other) for position, other in enumerate(result)]
    return [graph.shorten(size) for size in result]


def without_flagged(shape: Sequence[Size], flags: Sequence[Condition], count: int) -> list[Size]:
    """The shape less its flagged axes, of which there are `count`."""
    if all(isinstance(flag, bool) for flag in flags):
        return [size for size, flag in zip(shape, flags, strict=True) if not flag]
    result: list[Size] = [1] * (len(shape) - count)
    kept: Size = 0
    for size, flag in zip(shape, flags, strict=True):
        result = [choose(equal(kept, place), choose(flag, other, size), other) for place, other in enumerate(result)]
        kept = kept + choose(flag, 0, 1)
    return result
