"""PyTorch modules and Hugging Face models, exported to ONNX by PyTorch. Importing this imports torch."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sparsec.errors import OptionError
from sparsec.frontend.pytorch.call import as_array
from sparsec.frontend.pytorch.export import evaluating, export_first
from sparsec.frontend.pytorch.modules import calls_on

Shapes = Mapping[str, Sequence[int]]


def export_module(model: torch.nn.Module, inputs: Any, shapes: Shapes, path: Path) -> dict[str, np.ndarray] | None:
    """Returns `inputs` as feeds for the file. A model of transformers needs none, since its own are known."""
    transformers = sys.modules.get("transformers")
    pretrained = bool(transformers and isinstance(model, transformers.PreTrainedModel))
    if inputs is None and not pretrained:
        raise OptionError(
            f"{type(model).__name__} is a PyTorch module, so it needs an example: inputs={{name: tensor}}"
        )
    with evaluating(model), _gathering_experts(model):
        if inputs is None:
            from sparsec.frontend.pytorch.tasks import usual_calls

            export_first(usual_calls(model, shapes), path)
            return None
        example, calls = calls_on(model, inputs, pretrained)
        export_first(calls, path)
    return {name: as_array(tensor) for name, tensor in example.items()}


def export_folder(folder: Path, label: str, shapes: Shapes, path: Path) -> None:
    from sparsec.frontend.pytorch.pretrained import load_pretrained, picture_size

    export_module(load_pretrained(folder, label), None, picture_size(folder) | dict(shapes), path)


@contextmanager
def _gathering_experts(model: Any) -> Iterator[None]:
    """Of transformers' ways to run a mixture of experts, only this one has ONNX operators and no loop over the data."""
    if not hasattr(model, "get_experts_implementation"):
        yield
        return
    before = model.get_experts_implementation()
    model.set_experts_implementation("batched_mm")
    try:
        yield
    finally:
        model.set_experts_implementation(before)
