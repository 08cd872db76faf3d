"""Find a Hugging Face model's files, in a folder or on the hub."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from sparsec import progress
from sparsec.errors import ModelError

PREFIX = "hf:"

_NAME = re.compile(r"hf:(?P<repository>[\w.-]+(/[\w.-]+)?)(/(?P<file>[^@]+\.onnx))?(@(?P<revision>.+))?")
_SETTINGS = ["config.json", "preprocessor_config.json", "modules.json"]
_WEIGHTS = (["model.safetensors*", "model-*.safetensors"], ["pytorch_model.bin*", "pytorch_model-*.bin"])
_ONNX_FILES = ("model.onnx", "onnx/model.onnx")


def is_pretrained(name: str) -> bool:
    path = Path(name)
    try:
        return name.startswith(PREFIX) or (path.expanduser() / "config.json").is_file()
    except (OSError, RuntimeError, ValueError):
        return False


def locate(name: str) -> Path:
    """The folder of PyTorch weights or, for a model that has none, its ONNX file."""
    if name.startswith(PREFIX):
        return _download(name)
    folder = Path(name).expanduser()
    files = [path.relative_to(folder).as_posix() for pattern in ("*", "onnx/*") for path in folder.glob(pattern)]
    return folder if _weights_among(files) else folder / _onnx_file_among(files, name)


def _download(name: str) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    if not (parts := _NAME.fullmatch(name)):
        raise ModelError(f"{name} is no model's name; write hf:OWNER/NAME, or hf:OWNER/NAME/FILE.onnx")

    def fetch(patterns: list[str]) -> Path:
        where = parts["repository"], parts["revision"]
        return Path(huggingface_hub.snapshot_download(where[0], revision=where[1], allow_patterns=patterns))

    progress.report("downloading")
    try:
        if not parts["file"]:
            for patterns in _WEIGHTS:
                folder = fetch(_SETTINGS + patterns)
                if _weights_among([path.name for path in folder.glob("*")]):
                    return folder
        for file in [parts["file"]] if parts["file"] else _ONNX_FILES:
            if (path := fetch([file, f"{file}?data*"]) / file).is_file():
                return path
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError, OSError) as error:
        said = next(filter(None, str(error).splitlines()), type(error).__name__)
        raise ModelError(
            f"{name}: cannot download it ({said:.200}); check the name at huggingface.co and the network, "
            "and run `hf auth login` if the model is private or gated"
        ) from error
    if parts["file"]:
        raise ModelError(f"{name}: {parts['repository']} has no file {parts['file']}")
    raise _no_model(name)


def _weights_among(files: Collection[str]) -> bool:
    return any(fnmatchcase(file, pattern) for patterns in _WEIGHTS for pattern in patterns for file in files)


def _onnx_file_among(files: Collection[str], name: str) -> str:
    if found := [file for file in _ONNX_FILES if file in files]:
        return found[0]
    raise _no_model(name)


def _no_model(name: str) -> ModelError:
    return ModelError(
        f"{name} has neither PyTorch weights (model.safetensors) nor a model.onnx; "
        f"if it has another ONNX file, name that: {name.partition('@')[0].rstrip('/')}/FILE.onnx"
    )
