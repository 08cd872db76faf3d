"""Any PyTorch module, on the user's example: which arguments it takes, and which of their sizes may change."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from sparsec.errors import InputError
from sparsec.frontend.pytorch.call import Axes, Call, Tensors, Tracing, as_tensor, tensors_in
from sparsec.frontend.pytorch.export import brief


def calls_on(model: torch.nn.Module, inputs: Any, pretrained: bool) -> tuple[Tensors, Iterator[Call]]:
    """The example's tensors, and ways to export: with every size dynamic that can be, then the batch, then none."""
    arguments, by_name = _arguments(model, inputs)
    example = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}

    def function(module: torch.nn.Module, tensors: Tensors) -> Tensors:
        given = arguments | tensors
        results = tensors_in(module(**given) if by_name else module(*given.values()))
        return {f"output.{name}" if name in example else name: tensor for name, tensor in results.items()}

    def fault(sizes: Mapping[str, int], axes: Axes) -> str | None:
        try:
            return None if function(model, _resized(example, axes, sizes)) else "it gives no tensor"
        except Exception as error:  # the user's own code
            return brief(error)

    if reason := fault({}, {}):
        raise InputError(f"{type(model).__name__} does not run on the example inputs {list(arguments)}: {reason}")

    def calls() -> Iterator[Call]:
        axes = _axes(example)
        given = {size: example[name].shape[at] for name, names in axes.items() for at, size in names.items()}
        found = {size: next((n for n in _tries(given[size]) if not fault({size: n}, axes)), 0) for size in given}
        changeable = tuple(size for size in found if found[size])
        for dynamic in dict.fromkeys([changeable, tuple(size for size in changeable if size == "batch"), ()]):
            traced = {size: 2 for size in dynamic if given[size] == 1}  # the exporters take a size of 1 as fixed
            changes = [traced, {}, {size: found[size] for size in dynamic}]
            changes += [{size: found[size]} for size in dynamic]
            distinct = map(dict, dict.fromkeys(tuple(sizes.items()) for sizes in changes))
            examples = tuple(_resized(example, axes, sizes) for sizes in distinct if not fault(sizes, axes))
            chosen = {name: {at: size for at, size in names.items() if size in dynamic} for name, names in axes.items()}
            yield Call(model, function, examples, chosen, Tracing.IF_RIGHT if pretrained else Tracing.IF_UNDOUBTED)

    return example, calls()


def _arguments(model: torch.nn.Module, inputs: Any) -> tuple[dict[str, Any], bool]:
    """By name, and whether `forward` takes them so. It gets them in order if it knows none of the names."""
    try:
        parameters = inspect.signature(model.forward).parameters
    except ValueError:  # TorchScript
        parameters = {}  # type: ignore[assignment, unused-ignore]
    named = [name for name, item in parameters.items() if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)]
    if isinstance(inputs, Mapping):
        by_name = any(name in named for name in inputs) or any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    else:
        values = inputs if isinstance(inputs, tuple | list) else [inputs]
        inputs = {named[at] if at < len(named) else f"input_{at}": value for at, value in enumerate(values)}
        by_name = False
    device = next((parameter.device for parameter in model.parameters()), None)
    arguments = {}
    for name, value in inputs.items():
        if isinstance(value, np.ndarray | np.generic):
            value = as_tensor(np.array(value))
        elif not isinstance(value, torch.Tensor) and tensors_in(value):
            raise InputError(
                f"the example {name!r} holds tensors in a {type(value).__name__}; each must be an argument"
            )
        arguments[name] = value.detach().to(device) if isinstance(value, torch.Tensor) else value
    return arguments, by_name


def _axes(example: Tensors) -> Axes:
    """A name for every axis. Those that have the same place and size are taken to change together."""
    names: dict[tuple[int, int], str] = {}
    return {
        name: {
            axis: names.setdefault((axis, size), f"{name}_{axis}" if names else "batch")
            for axis, size in enumerate(tensor.shape)
        }
        for name, tensor in example.items()
    }


def _tries(size: int) -> list[int]:
    """Far enough from the size that no stride hides the change. The smaller comes first, being quicker."""
    return [count for count in (size // 2 + 1 if size > 8 else 0, 2 * size + 1, 2 * size) if count > 1 and size]


def _resized(example: Tensors, axes: Axes, sizes: Mapping[str, int]) -> Tensors:
    """Cut short or repeated, so that the values stay ones that the model takes."""
    resized = {name: tensor.clone() for name, tensor in example.items()}
    for name, names in axes.items():
        for axis, size in names.items():
            if size in sizes:
                tensor = resized[name]
                places = torch.arange(sizes[size], device=tensor.device) % tensor.shape[axis]
                resized[name] = tensor.index_select(axis, places)
    return resized
