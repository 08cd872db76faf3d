"""PyTorch modules and Hugging Face models, exported to ONNX by PyTorch. Importing this imports torch."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sparsec.errors import OptionError
from sparsec.frontend.pytorch.call import as_array
from sparsec.frontend.pytorch.export import evaluating, export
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
    with evaluating(model):
        if inputs is None:
            from sparsec.frontend.pytorch.tasks import usual_calls

            export(usual_calls(model, shapes), path)
            return None
        example, calls = calls_on(model, inputs, pretrained)
        export(calls, path)
    return {name: as_array(tensor) for name, tensor in example.items()}


def export_folder(folder: Path, label: str, shapes: Shapes, path: Path) -> None:
    from sparsec.frontend.pytorch.pretrained import load_pretrained, picture_size

    export_module(load_pretrained(folder, label), None, picture_size(folder) | dict(shapes), path)
