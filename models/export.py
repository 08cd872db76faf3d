"""Make a recipe's model, and export it as sparsec exports any other. `make.py` is the command that calls this."""

import re
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from catalogue import Recipe
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from sparsec.frontend.pytorch.call import Tracing
from sparsec.frontend.pytorch.export import export_first
from sparsec.frontend.pytorch.tasks import usual_calls
from sparsec.tools.output import drafting


def export(recipe: Recipe, path: Path, dynamo: bool, tiny: bool) -> None:
    torch.manual_seed(0)
    model = load(recipe, tiny).eval()
    calls = usual_calls(model, {"pixel_values": [getattr(model.config, "image_size", 224)] * 2})
    with torch.no_grad(), drafting(path) as draft:
        export_first((replace(call, tracing=Tracing.NEVER) if dynamo else call for call in calls), draft)


def load(recipe: Recipe, tiny: bool) -> transformers.PreTrainedModel:
    architecture = getattr(transformers, recipe.architecture)
    if tiny:
        model = architecture(architecture.config_class(**recipe.config, **recipe.tiny))
        with torch.no_grad():  # a new model's biases are 0 and its norms 1, which exporters fold away
            for parameter in model.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
    elif recipe.repository is None:
        model = architecture(architecture.config_class(**recipe.config))
        _settle_batch_norms(model)
    elif recipe.repository.startswith("timm/"):
        model = architecture(architecture.config_class(**recipe.config))
        weights = load_file(hf_hub_download(recipe.repository, "model.safetensors"))
        model.load_state_dict({_resnet_name(name): value for name, value in weights.items()})
    else:
        model = architecture.from_pretrained(recipe.repository, dtype=torch.float32)
    model.config.use_cache = recipe.task == "generate"
    return model.get_encoder() if recipe.task == "speech" else model


def _settle_batch_norms(model: transformers.PreTrainedModel) -> None:
    """Give a network with random weights true running statistics, without which its activations shrink to nothing."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
            torch.nn.init.normal_(module.bias, std=0.2)
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))


def _resnet_name(name: str) -> str:
    """A timm ResNet's parameter under the name that transformers gives it."""
    name = re.sub(r"^(conv|bn)1", r"resnet.embedder.embedder.\1", name)
    name = re.sub(r"^layer(\d)", lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers", name)
    name = re.sub(r"(conv|bn)(\d)", lambda match: f"layer.{int(match[2]) - 1}.{match[1]}", name)
    name = name.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
    return name.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.").replace("fc.", "classifier.1.")
