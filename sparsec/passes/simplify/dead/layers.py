"""Find the layers on both sides of a tensor, and take features out of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from sparsec import ir
from sparsec.epilogues import Bias
from sparsec.epilogues.merge import merged
from sparsec.epilogues.step import known_results
from sparsec.ops import Linear
from sparsec.passes.graph import Graph, Var
from sparsec.passes.shapes import float_tensor, only_regroups_tokens, reshaped, ungrouped
from sparsec.sparsity.matrix import Matrix


@dataclass(frozen=True)
class Producer:
    """A layer whose features are independent of one another, with the layers that give it its operands."""

    var: Var
    layer: Linear
    operands: Sequence["Producer"]

    def layers(self) -> list[Linear]:
        return [self.layer, *(layer for operand in self.operands for layer in operand.layers())]

    def constants(self) -> np.ndarray:
        """Each feature's value where it does not depend on the input, and NaN elsewhere."""
        values = np.where(self.layer.weight.used_rows, np.nan, 0)
        return known_results(self.layer.epilogue, values, [operand.constants() for operand in self.operands])

    def keeping(self, graph: Graph, kept: np.ndarray, what: str) -> Var:
        """Emit the layer with only these features."""
        leading, count = ir.shape_of(self.var)[:-1], int(kept.sum())
        operands = [reshaped(graph, o.keeping(graph, kept, what), [*leading, count], self.var) for o in self.operands]
        layer = replace(
            self.layer,
            weight=self.layer.weight.part(rows=kept),
            epilogue=tuple(step.of_features(kept) for step in self.layer.epilogue),
            notes=_noted(self.layer, kept, "outputs", what),
        )
        call = ir.call(layer, [graph.arguments(self.var)[0], *operands], float_tensor(*leading, count))
        return graph.emit(call, self.var)


def find_producer(graph: Graph, tensor: relax.Expr, readers: Sequence[Var]) -> Producer | None:
    """The layer behind the tensor, if nothing but these readers needs it."""
    var = ungrouped(graph, tensor)
    layer, own = _plain_layer(graph, var), _readers(graph, var)
    if not layer or own is None or not set(own) <= set(readers):
        return None
    if any(step.mixes_features for step in layer.epilogue):
        return None
    x, *tensors = graph.arguments(var)
    sources = [ungrouped(graph, tensor) for tensor in (x, *tensors)]
    operands = [operand for tensor in tensors if (operand := find_producer(graph, tensor, [var]))]
    return Producer(var, layer, operands) if len(set(sources)) == len(sources) == len(operands) + 1 else None


def find_consumers(graph: Graph, var: Var) -> dict[Var, Linear]:
    """The layers that multiply it, if nothing else needs it."""
    consumers = {}
    for reader in _readers(graph, var) or ():
        layer = _plain_layer(graph, reader)
        if not layer or any(ungrouped(graph, operand).same_as(var) for operand in graph.arguments(reader)[1:]):
            return {}
        consumers[reader] = layer
    return consumers


def unread(consumers: dict[Var, Linear]) -> np.ndarray:
    return ~np.logical_or.reduce([layer.weight.used_columns for layer in consumers.values()])


def feed(
    graph: Graph, consumers: dict[Var, Linear], source: Var, kept: np.ndarray, constants: np.ndarray, what: str
) -> None:
    """Let the consumers read `source`, which has only the kept features. The others' constants join their biases."""
    for var, layer in consumers.items():
        shift = (layer.weight.part(columns=~kept).csr @ np.nan_to_num(constants[~kept])).astype(np.float32)
        smaller = replace(
            layer,
            weight=layer.weight.part(columns=kept),
            epilogue=merged([Bias(shift), *layer.epilogue]) if shift.any() else layer.epilogue,
            notes=_noted(layer, kept, "inputs", what),
        )
        x, *operands = graph.arguments(var)
        x = reshaped(graph, source, [*ir.shape_of(x)[:-1], int(kept.sum())], var)
        graph.respecify(var, smaller, [x, *operands])


def _readers(graph: Graph, var: Var) -> list[Var] | None:
    """Through any views. None if something outside the block reads it."""
    if not graph.is_read_only_by(var, graph.users(var)):
        return None
    found = []
    for user in graph.users(var):
        further = _readers(graph, user) if only_regroups_tokens(graph, user) else [user]
        if further is None:
            return None
        found += further
    return found


def _plain_layer(graph: Graph, var: relax.Expr) -> Linear | None:
    """A quantised layer's grids and groups depend on all its features."""
    layer = graph.spec(var, Linear)
    return layer if type(layer) is Linear and type(layer.weight) is Matrix else None


def _noted(layer: Linear, kept: np.ndarray, side: str, what: str) -> tuple[str, ...]:
    """Replaces an earlier note on the same side."""
    ending = f" of its {layer.origin.shape[side == 'inputs']} {side}"
    return (*(note for note in layer.notes if not note.endswith(ending)), f"dead {what} leave {kept.sum()}{ending}")
