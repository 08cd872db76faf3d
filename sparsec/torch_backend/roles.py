"""What each argument and result of a graph that torch.compile captured is to sparsec."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from sparsec.frontend.pytorch.call import Axes


@dataclass(frozen=True)
class Roles:
    """By position. Arguments that are in none of these are unused."""

    weights: tuple[int, ...]  # parameters and buffers, which are compiled in
    inputs: dict[int, str]  # the other tensors, with their names
    sizes: dict[int, tuple[int, int]]  # numbers that are an input's size: its position, and the axis
    numbers: tuple[int, ...]  # other Python numbers, which are compiled in
    axes: Axes
    constants: frozenset[int]  # results that only weights decide, such as a pruning hook's masked weight


def roles_of(graph: fx.Graph, examples: Sequence[Any]) -> Roles:
    arguments = graph.find_nodes(op="placeholder")
    tensors = [at for at, node in enumerate(arguments) if torch.is_tensor(examples[at]) and not _is_number(node)]
    weights = tuple(at for at in tensors if _is_weight(examples[at]))
    inputs = {at: re.sub(r"^[lg]_(?=[a-z])", "", arguments[at].name) + str(at) for at in tensors if at not in weights}
    axes = {
        name: {axis: str(size) for axis, size in enumerate(_value(arguments[at]).shape) if not str(size).isdigit()}
        for at, name in inputs.items()
    }
    places = {size: (at, axis) for at, name in inputs.items() for axis, size in axes[name].items()}
    others = [at for at, node in enumerate(arguments) if at not in tensors and node.users]
    sizes = {at: places[size] for at in others if (size := str(_value(arguments[at]))) in places}
    numbers = tuple(at for at in others if at not in sizes)
    return Roles(weights, inputs, sizes, numbers, axes, _constant_results(graph, {arguments[at] for at in weights}))


def results_of(graph: fx.Graph) -> Sequence[Any]:
    return graph.find_nodes(op="output")[0].args[0]


def needs_gradients(graph: fx.Graph) -> bool:
    return any(getattr(_value(result), "requires_grad", False) for result in results_of(graph))


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _is_weight(example: torch.Tensor) -> bool:
    return isinstance(example, torch.nn.Parameter) or bool(getattr(example, "_dynamo_static_input_type", None))


def _is_number(node: fx.Node) -> bool:
    """A float that may change is passed as a tensor."""
    return bool(node.users) and all(user.target == "item" for user in node.users)


def _constant_results(graph: fx.Graph, weights: set[fx.Node]) -> frozenset[int]:
    constant = set(weights)
    for node in graph.nodes:
        sources, value = node.all_input_nodes, _value(node)
        if sources and constant.issuperset(sources) and torch.is_tensor(value) and value._version == 0:
            constant.add(node)
    return frozenset(at for at, result in enumerate(results_of(graph)) if result in constant)
