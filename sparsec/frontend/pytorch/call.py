"""A PyTorch module as a function from named tensors to named tensors, which is what an ONNX file is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import ml_dtypes
import numpy as np
import torch

Tensors = dict[str, torch.Tensor]
Axes = Mapping[str, Mapping[int, str]]


class Tracing(Enum):
    """When a trace may stand for the model."""

    NEVER = auto()
    IF_UNDOUBTED = auto()  # it is right on the examples, and the tracer saw Python read no tensor
    IF_RIGHT = auto()  # on the examples: for code that branches only on sizes


@dataclass(frozen=True)
class Call:
    model: torch.nn.Module
    function: Callable[[torch.nn.Module, Tensors], Tensors]
    examples: tuple[Tensors, ...]  # the first is exported, and the file is checked on all
    axes: Axes  # for each input, the names of its dynamic axes
    tracing: Tracing

    @cached_property
    def results(self) -> list[Tensors]:
        return [self.run(example) for example in self.examples]

    def run(self, example: Tensors) -> Tensors:
        return self.function(self.model, {name: tensor.clone() for name, tensor in example.items()})


class Flat(torch.nn.Module):
    """What the exporters take: positional tensors in, and a tuple out."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.model, self.function, self.names = call.model, call.function, list(call.examples[0])
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.function(self.model, dict(zip(self.names, tensors, strict=True))).values())


def as_array(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def as_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def tensors_in(value: object, name: str = "") -> Tensors:
    """Of a nested result, named by their keys and places. What is no tensor, such as a cache object, is left out."""
    if isinstance(value, torch.Tensor):
        return {name or "output": value}
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        parts = {f"{name}.{key}" if name else str(key): part for key, part in value.items()}
    elif isinstance(value, list | tuple):
        parts = {f"{name or 'output'}.{place}": part for place, part in enumerate(value)}
    else:
        parts = {}
    return {key: tensor for path, part in parts.items() for key, tensor in tensors_in(part, path).items()}
