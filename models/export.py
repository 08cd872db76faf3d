"""Download a model from the Hugging Face hub and export it to ONNX. `make.py` is the command that calls this."""

import re
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch
import transformers
from catalogue import Recipe
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

OPSET = 18
BATCH, SEQUENCE, PAST = 2, 7, 3  # of the traced call; none is 0 or 1, which exporters would take as fixed
TOKENS = {0: "batch", 1: "sequence"}

Axes = dict[int, str]


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, tuple[torch.Tensor, Axes]]  # an example, and its dynamic axes
    outputs: dict[str, Axes]


class FlatCall(torch.nn.Module):
    """A transformers model with plain tensors for arguments and results, the key/value cache included."""

    def __init__(self, model: transformers.PreTrainedModel, signature: Signature) -> None:
        super().__init__()
        self.model = model
        self.names = [name for name in signature.inputs if not name.startswith("past_key_values")]
        self.result = next(iter(signature.outputs))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        arguments = dict(zip(self.names, tensors, strict=False))
        past = tensors[len(self.names) :]
        if not past:
            return (self.model(**arguments)[self.result],)
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(**arguments, past_key_values=cache, use_cache=True)[self.result]
        return (result, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values)))


def export(recipe: Recipe, path: Path, dynamo: bool, tiny: bool) -> None:
    torch.manual_seed(0)
    model = load(recipe, tiny).eval()
    signature = signature_of(recipe, model.config)
    examples = tuple(example for example, _ in signature.inputs.values())
    axes = {name: dynamic for name, (_, dynamic) in signature.inputs.items()}
    sizes = {"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes | signature.outputs}
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        draft = Path(folder, path.name)
        torch.onnx.export(
            FlatCall(model, signature).eval(),
            examples,
            str(draft),
            input_names=list(signature.inputs),
            output_names=list(signature.outputs),
            opset_version=OPSET,
            dynamo=dynamo,
            external_data=False,
            verbose=False,
            **sizes,
        )
        onnx.checker.check_model(draft)
        draft.replace(path)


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
    model.config.use_cache = False
    return model.get_encoder() if recipe.task == "speech" else model


def signature_of(recipe: Recipe, config: transformers.PretrainedConfig) -> Signature:
    if recipe.task == "image":
        side = getattr(config, "image_size", 224)
        return Signature({"pixel_values": (torch.randn(BATCH, 3, side, side), {0: "batch"})}, {"logits": {0: "batch"}})
    if recipe.task == "speech":
        features = torch.randn(BATCH, config.num_mel_bins, 2 * config.max_source_positions)
        return Signature({"input_features": (features, {0: "batch"})}, {"last_hidden_state": {0: "batch"}})
    ids = torch.randint(3, config.vocab_size, (BATCH, SEQUENCE))
    mask = torch.ones(BATCH, SEQUENCE + (PAST if recipe.task == "generate" else 0), dtype=torch.int64)
    mask[1, -2:] = 0  # with no padding in the example, the trace may leave the mask out
    inputs = {"input_ids": (ids, TOKENS), "attention_mask": (mask, TOKENS)}
    if recipe.task == "encode":
        if getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = (torch.zeros_like(ids), TOKENS)
        return Signature(inputs, {"last_hidden_state": TOKENS})
    outputs = {"logits": TOKENS}
    if recipe.task == "generate":
        inputs["attention_mask"] = (mask, {0: "batch", 1: "total_sequence"})
        inputs["position_ids"] = (torch.arange(PAST, PAST + SEQUENCE).repeat(BATCH, 1), TOKENS)
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        shape = (BATCH, heads, PAST, config.hidden_size // config.num_attention_heads)
        for layer in range(config.num_hidden_layers):
            for part in ("key", "value"):
                inputs[f"past_key_values.{layer}.{part}"] = (torch.randn(shape), {0: "batch", 2: "past_sequence"})
                outputs[f"present.{layer}.{part}"] = {0: "batch", 2: "total_sequence"}
    return Signature(inputs, outputs)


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
