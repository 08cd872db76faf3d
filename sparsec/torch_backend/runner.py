"""Run one captured graph: by a module that was compiled for the weights as they are now, or else by PyTorch."""

import threading
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from sparsec.errors import InputError, OptionError, SparsecError, SparsecWarning, UnsupportedError
from sparsec.frontend.pytorch.export import brief
from sparsec.options import Options
from sparsec.torch_backend.compiled import Compiled
from sparsec.torch_backend.roles import needs_gradients, roles_of

_MOST_COMPILES = 8
_SLOW_TO_COMPARE = 1 << 20  # bytes


@dataclass
class _Instance:
    """torch.compile captures one graph for all the modules of a class, and passes each one's weights to it."""

    compiled: dict[tuple[Any, ...], Compiled] = field(default_factory=dict)  # by the numbers that are compiled in
    compiles: int = 0


class Runner:
    def __init__(self, graph: torch.fx.GraphModule, examples: Sequence[Any], options: Options) -> None:
        self._graph, self._options = graph, options
        self._roles = roles_of(graph.graph, examples)
        self._refusal = _refusal(graph, examples)
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._compiling = threading.Lock()
        self._warned = False

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        try:
            if self._refusal:
                raise UnsupportedError(self._refusal)
            return self._compiled(arguments)(arguments)
        except (UnsupportedError, InputError) as error:
            reason = str(error)
        results = self._graph(*arguments)  # for a bad input, this raises PyTorch's own error
        if not self._warned:
            self._warned = True
            warnings.warn(f"this graph runs in PyTorch, not in sparsec: {reason}", SparsecWarning, stacklevel=2)
        return results

    def _compiled(self, arguments: Sequence[Any]) -> Compiled:
        key = tuple(id(arguments[at]) for at in self._roles.weights)
        numbers = tuple(_number(arguments[at]) for at in self._roles.numbers)
        compiled = (instance := self._instances.get(key)) and instance.compiled.get(numbers)
        if compiled and compiled.has_weights(arguments):
            return compiled
        with self._compiling:
            instance = self._instances.get(key) or self._add_instance(key, arguments)
            compiled = instance.compiled.get(numbers)
            if compiled and compiled.has_weights(arguments):  # another thread's
                return compiled
            if compiled:
                instance.compiled.clear()
            if instance.compiles == _MOST_COMPILES:
                raise UnsupportedError(f"its weights or Python numbers have changed {_MOST_COMPILES} times")
            instance.compiles += 1
            instance.compiled[numbers] = self._compile(arguments)
            return instance.compiled[numbers]

    def _add_instance(self, key: tuple[int, ...], arguments: Sequence[Any]) -> _Instance:
        for at in self._roles.weights:
            weakref.finalize(arguments[at], self._instances.pop, key, None).atexit = False
        return self._instances.setdefault(key, _Instance())

    def _compile(self, arguments: Sequence[Any]) -> Compiled:
        try:
            compiled = Compiled(self._graph, self._roles, arguments, self._options)
        except OptionError:
            raise
        except SparsecError as error:
            self._refusal = str(error)
            raise UnsupportedError(self._refusal) from error
        except Exception as error:  # PyTorch's own, on these inputs, or a fault
            raise UnsupportedError(brief(error)) from error
        pairs = zip(self._roles.weights, compiled.snapshots, strict=True)
        if (compared := sum(arguments[at].nbytes for at, snapshot in pairs if not snapshot.shared)) > _SLOW_TO_COMPARE:
            warnings.warn(
                f"{compared / 1e6:.0f} MB of weights are in memory that numpy or another process may write, so every "
                "call compares them with what was compiled; `p.data = p.data.clone()` for each parameter ends that",
                SparsecWarning,
                stacklevel=4,
            )
        return compiled


def _refusal(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> str | None:
    """torch.compile captures another graph when any of these changes."""
    if needs_gradients(graph.graph):
        return "it needs gradients, and sparsec is for inference; call it under torch.no_grad()"
    if torch.is_autocast_enabled("cpu"):
        return 'autocast is on; options={"precision": 16} is sparsec\'s way to narrow'
    for tensor in filter(torch.is_tensor, examples):
        if (
            not tensor.is_cpu
            or tensor.layout != torch.strided
            or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        ):
            return (
                f"it takes a {type(tensor).__name__} ({tensor.layout}, {tensor.device}), which is no plain CPU tensor"
            )
    return None


def _number(value: Any) -> Any:
    return value.item() if torch.is_tensor(value) else value
