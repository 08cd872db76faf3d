"""Data from files: arrays, text through the model's tokenizer, and pictures through its preprocessor."""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from sparsec import progress
from sparsec.errors import InputError, OptionError, ToolchainError
from sparsec.frontend import hub
from sparsec.frontend.onnx.source import Port, Source
from sparsec.runtime.input_files import read_inputs

_TEXT = (".txt", ".text")
_PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_LONGEST_TEXT = 512  # tokens
_MOST_TEXTS, _MOST_PICTURE_BYTES = 100_000, 1e9


def files_among(data: Any) -> list[str]:
    """None of them if the data is arrays."""
    items = [data] if isinstance(data, str | os.PathLike) else data if isinstance(data, list | tuple) else ()
    return [os.fspath(item) for item in items] if all(isinstance(item, str | os.PathLike) for item in items) else []


def read_data(
    source: Source, files: Sequence[str], preprocessor: str | None, labelled: bool
) -> list[Mapping[str, Any]]:
    """Several .npz files, each with all the inputs, are so many feeds."""
    paths, names = [Path(file) for file in files], [port.name for port in source.inputs]
    if all(path.suffix.lower() in _TEXT for path in paths):
        texts = [line for path in paths for line in _lines(path)]
        return _tokenised(source, _at_most(_MOST_TEXTS, texts, labelled), preprocessor)
    if all(path.is_dir() and not any(path.glob("input_*.pb")) for path in paths):
        return _preprocessed(source, [picture for path in paths for picture in _pictures(path)], preprocessor, labelled)
    if len(files) > 1:
        first = read_inputs(files[:1], names) if paths[0].suffix == ".npz" or paths[0].is_dir() else {}
        if set(first) == set(names):
            return [first, *(read_inputs([file], names) for file in files[1:])]
    return [read_inputs(files, names)]


def read_labels(labels: Any) -> np.ndarray:
    """A class's number for each example: an array, an .npy file, or text with one on each line."""
    if isinstance(labels, str | os.PathLike):
        path = Path(labels)
        labels = [*read_inputs([path], ["labels"]).values()] if path.suffix in (".npy", ".npz") else _lines(path)
    try:
        numbers = np.asarray(labels, np.float64).squeeze()
    except (TypeError, ValueError) as error:
        raise InputError(f"each label must be the number of a class: {error}") from error
    if numbers.ndim != 1 or not np.isfinite(numbers).all() or (numbers % 1).any():
        raise InputError("the labels must be one whole number for each example, which is the index of its class")
    return numbers.astype(np.int64)


def _at_most(count: int, items: Sequence[Any], labelled: bool) -> Sequence[Any]:
    """Evenly spaced. More would not be used in the time."""
    if labelled and len(items) > count:
        raise InputError(f"with labels, give at most {count:,} examples, not {len(items):,}")
    return items[:: len(items) // (count + 1) + 1]


def _lines(path: Path) -> list[str]:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from error
    return [line.strip() for line in text.split("\n") if line.strip()]


def _pictures(folder: Path) -> list[Path]:
    shown = (
        path for path in folder.rglob("*") if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if found := sorted(path for path in shown if path.suffix.lower() in _PICTURES):
        return found
    raise InputError(f"{folder} has no pictures, and no input_*.pb files")


def _tokenised(source: Source, texts: Sequence[str], given: str | None) -> list[Mapping[str, Any]]:
    tokenizer = _pretrained("AutoTokenizer", "tokenizer", source, given)
    progress.report("tokenising")
    shape = next((port.shape for port in source.inputs if port.name == "input_ids"), None)
    fixed = shape[-1] if shape and isinstance(shape[-1], int) else None
    longest = fixed or min(tokenizer.model_max_length, _LONGEST_TEXT)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    padding, wanted = "max_length" if fixed else False, {"return_token_type_ids": True, "return_attention_mask": True}
    singles: list[Mapping[str, Any]] = []
    for text in texts:
        encoded = dict(
            tokenizer([text], truncation=True, max_length=longest, padding=padding, return_tensors="np", **wanted)
        )
        encoded["position_ids"] = np.maximum(encoded["attention_mask"].cumsum(axis=1) - 1, 0)
        singles.append(
            {port.name: encoded[port.name] if port.name in encoded else _empty_cache(port) for port in source.inputs}
        )
    return singles


def _empty_cache(port: Port) -> np.ndarray:
    if not (port.name.startswith("past") and port.shape):
        raise InputError(f"the tokenizer does not give the model's input {port.name!r}; give the data as arrays")
    return np.zeros([1, *(size if isinstance(size, int) else 0 for size in port.shape[1:])], port.dtype)


def _preprocessed(
    source: Source, pictures: Sequence[Path], given: str | None, labelled: bool
) -> list[Mapping[str, Any]]:
    if len(source.inputs) != 1:
        raise InputError(f"pictures suit a model with one input, and this has {len(source.inputs)}; give arrays")
    processor = _pretrained("AutoImageProcessor", "preprocessor", source, given, "PIL")
    from PIL import Image, ImageOps

    def pixels(path: Path) -> np.ndarray:
        try:
            with Image.open(path) as image:
                return processor(ImageOps.exif_transpose(image).convert("RGB"), return_tensors="np")["pixel_values"]
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(f"{path} cannot be read as a picture: {error}") from error

    chosen = _at_most(int(_MOST_PICTURE_BYTES / pixels(pictures[0]).nbytes), pictures, labelled)
    singles: list[Mapping[str, Any]] = []
    for path in chosen:
        progress.report("reading the pictures", len(singles), len(chosen))
        singles.append({source.inputs[0].name: pixels(path)})
    return singles


def _pretrained(kind: str, what: str, source: Source, given: str | None, *packages: str) -> Any:
    """The one that was named, or else that of the model's hub name or folder."""
    if missing := [package for package in ("transformers", *packages) if not find_spec(package)]:
        raise ToolchainError(f'reading this data needs {missing[0]}; run `pip install ".[hf]"` in sparsec\'s checkout')
    import transformers

    near = [path for path in (Path(source.label), *Path(source.label).absolute().parents[:2]) if path.is_dir()]
    folders = (str(path) for path in near if any(path.glob(f"{what}*.json")))
    name = given or (source.label if source.label.startswith(hub.PREFIX) else next(folders, None))
    if not name:
        raise OptionError(f"this data needs the model's {what}; name its folder or hf:OWNER/NAME with --preprocessor")
    revision = None
    if name.startswith(hub.PREFIX):
        name, _, revision = name.removeprefix(hub.PREFIX).partition("@")
        name = "/".join(name.split("/")[:2])
    try:
        return getattr(transformers, kind).from_pretrained(name, revision=revision or None)
    except (OSError, ValueError, ImportError) as error:
        raise OptionError(f"cannot load the {what} of {name}: {' '.join(str(error).split()):.300}") from error
