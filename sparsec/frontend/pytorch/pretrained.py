"""Load a Hugging Face model's folder with transformers' own classes. No code from the folder is run."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from sparsec.errors import ModelError, UnsupportedError
from sparsec.frontend.pytorch.export import brief, quietly

_PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining")


def load_pretrained(folder: Path, label: str) -> torch.nn.Module:
    settings = _settings(folder / "config.json", label)
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        kind = "its own code, which sparsec never runs" if "auto_map" in settings else "a class that transformers lacks"
        raise UnsupportedError(
            f"{label} needs {kind}; upgrade transformers, or load the model yourself and pass it to sparsec.compile"
        )
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        with quietly():
            model, report = _class_of(settings, folder).from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
    except Exception as error:  # transformers' errors have no common base
        raise ModelError(f"{label}: transformers cannot load it: {brief(error)}") from error
    finally:
        if bars:
            transformers.logging.enable_progress_bar()
    model.config.use_cache = True  # which training often leaves off
    missing = sorted(report["missing_keys"])
    if any(key.startswith("pooler.") for key in missing):
        model.pooler = None
    if missing := [key for key in missing if not key.startswith("pooler.") and "masked_spec_embed" not in key]:
        raise ModelError(f"{label}: its weights lack {missing[0]}, which {type(model).__name__} needs")
    return model


def picture_size(folder: Path) -> dict[str, tuple[int, ...]]:
    """The shape that the model's preprocessor gives every picture, if that is always the same."""
    file = folder / "preprocessor_config.json"
    settings = _settings(file, str(folder)) if file.is_file() else {}
    size = (settings.get("do_center_crop", True) and settings.get("crop_size")) or settings.get("size")
    if isinstance(size, dict) and "crop_pct" in settings:
        size = size.get("shortest_edge", size)
    if isinstance(size, int) and "max_size" not in settings:
        return {"pixel_values": (size, size)}
    return {"pixel_values": (size["height"], size["width"])} if isinstance(size, dict) and "height" in size else {}


def _class_of(settings: dict[str, Any], folder: Path) -> Any:
    """The one that it was saved from, but without a head that only pretraining uses."""
    name = (settings.get("architectures") or [""])[0]
    embeds = (folder / "modules.json").is_file() and not name.endswith("ForSequenceClassification")
    if embeds or name.endswith(_PRETRAINING_HEADS) or not hasattr(transformers, name):
        text_encoders = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        known = embeds and transformers.CONFIG_MAPPING[settings["model_type"]] in text_encoders
        return transformers.AutoModelForTextEncoding if known else transformers.AutoModel
    return getattr(transformers, name)


def _settings(file: Path, label: str) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_text("utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"{label}: cannot read {file.name}: {error}") from error
