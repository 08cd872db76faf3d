"""A captured graph, compiled for one set of weights."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from sparsec.errors import UnsupportedError
from sparsec.frontend.pytorch.call import Call, Tensors, Tracing, as_array, as_tensor
from sparsec.frontend.pytorch.export import export_first
from sparsec.options import Options
from sparsec.runtime.module import Module
from sparsec.torch_backend.fused import WithoutFusedLayers
from sparsec.torch_backend.roles import Roles
from sparsec.torch_backend.snapshot import Snapshot, leave_files, same_bytes

_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Compiled:
    def __init__(self, graph: torch.fx.GraphModule, roles: Roles, arguments: Sequence[Any], options: Options) -> None:
        self._roles = roles
        weights = [arguments[at] for at in roles.weights]
        leave_files(weights)
        gradients = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.no_grad():
            self.snapshots = [Snapshot(weight) for weight in weights]
            example = {name: arguments[at].detach().clone() for at, name in roles.inputs.items()}
            closed = CapturedGraph(graph, roles, arguments, [snapshot.values() for snapshot in self.snapshots])
            results = _results_if_pure(closed, example, gradients)
            self._constants = {at: results[at] for at in roles.constants}
            self._kinds = [type(result) for result in results]
            self._computed = [
                at for at, result in enumerate(results) if result is not None and at not in roles.constants
            ]
            self.module = self._compile(closed, example, options) if self._computed else None

    def has_weights(self, arguments: Sequence[Any]) -> bool:
        return all(
            snapshot.matches(arguments[at]) for at, snapshot in zip(self._roles.weights, self.snapshots, strict=True)
        )

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        results: list[Any] = [None] * len(self._kinds)
        if self.module:
            feeds = {name: as_array(arguments[at]) for at, name in self._roles.inputs.items()}
            for at, array in zip(self._computed, self.module.run(None, feeds), strict=True):
                results[at] = array.item() if self._kinds[at] in _NUMBER_TYPES else as_tensor(array)
        for at, constant in self._constants.items():
            results[at] = torch._lazy_clone(constant)
        return results

    def _compile(self, closed: "CapturedGraph", example: Tensors, options: Options) -> Module:
        hook = sys.excepthook
        from sparsec.compiler import compile_model

        sys.excepthook = hook  # importing TVM installs one of its own

        def function(model: torch.nn.Module, tensors: Tensors) -> Tensors:
            results = model(tensors)
            return {f"result_{at}": _as_result(results[at], self._kinds[at]) for at in self._computed}

        # The graph has no branches, so a trace is right at its own sizes. No other sizes are at hand to check it on.
        tracing = Tracing.NEVER if any(self._roles.axes.values()) else Tracing.IF_RIGHT
        with tempfile.TemporaryDirectory(prefix="sparsec-") as folder:
            path = Path(folder, "graph.onnx")
            export_first([Call(closed, function, (example,), self._roles.axes, tracing)], path)
            return compile_model(path, options, {name: as_array(tensor) for name, tensor in example.items()}).module


class CapturedGraph(torch.nn.Module):
    """The graph as a function of its inputs alone."""

    def __init__(
        self, graph: torch.fx.GraphModule, roles: Roles, given: Sequence[Any], weights: Sequence[torch.Tensor]
    ):
        super().__init__()
        self.graph, self.roles = graph, roles
        self.numbers = {
            at: _Number(given[at].item()) if torch.is_tensor(given[at]) else given[at] for at in roles.numbers
        }
        self.count = len(given)
        for at, weight in zip(roles.weights, weights, strict=True):
            self.register_buffer(f"weight_{at}", weight)

    def forward(self, tensors: Tensors) -> Sequence[Any]:
        arguments: dict[int, Any] = {at: tensors[name] for at, name in self.roles.inputs.items()}
        arguments |= {at: arguments[holder].size(axis) for at, (holder, axis) in self.roles.sizes.items()}
        arguments |= {at: self.get_buffer(f"weight_{at}") for at in self.roles.weights} | self.numbers
        with WithoutFusedLayers():
            return self.graph.forward(*map(arguments.get, range(self.count)))


class _Number:
    """In place of a tensor that the graph only reads a number from."""

    def __init__(self, value: float) -> None:
        self.item = lambda: value


def _as_result(value: Any, kind: type) -> torch.Tensor:
    if kind not in _NUMBER_TYPES or torch.is_tensor(value):
        return value
    return torch.full((), value, dtype=_NUMBER_TYPES[kind])


def _results_if_pure(closed: CapturedGraph, example: Tensors, gradients: bool) -> Sequence[Any]:
    """A module only returns values. Whatever else the graph does is found by trying it on copies."""
    given = {name: tensor.clone() for name, tensor in example.items()}
    watched = [(tensor, tensor._version, torch._lazy_clone(tensor)) for tensor in (*given.values(), *closed.buffers())]
    with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(gradients):
        state = torch.get_rng_state()
        results = closed(given)
        if not torch.equal(state, torch.get_rng_state()):
            raise UnsupportedError("it draws random numbers; if that is dropout, call model.eval()")
        if torch.is_grad_enabled() != gradients:
            raise UnsupportedError("it turns gradients on or off for its caller")
    if any(tensor._version != version or not same_bytes(tensor, before) for tensor, version, before in watched):
        raise UnsupportedError("it changes an input or a buffer in place; if that is BatchNorm, call model.eval()")
    return results
