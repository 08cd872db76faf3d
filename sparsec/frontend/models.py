"""All that a tool takes as its model: ONNX, a Relax or PyTorch module, or a Hugging Face model's folder or name."""

import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from sparsec import progress
from sparsec.errors import ToolchainError
from sparsec.frontend import hub
from sparsec.frontend.onnx import read
from sparsec.frontend.onnx.source import Source

if TYPE_CHECKING:
    import torch
    import tvm

Model: TypeAlias = "read.Model | Source | tvm.IRModule | torch.nn.Module"
Feeds = Mapping[str, Any]


def open_model(
    model: Model, inputs: Any = None, shapes: Mapping[str, Sequence[int]] | None = None
) -> tuple[Source, Feeds | None]:
    """The model as ONNX, and `inputs` as feeds for that. A PyTorch module is exported on them, as its example.

    `shapes` are sizes that the caller will fix, which take the place of those that a Hugging Face model usually gets.
    """
    if isinstance(model, Source):
        return model, inputs
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        _require("torch", "onnxscript", extra="torch")
        from sparsec.frontend.pytorch import export_module

        return _exported(type(model).__name__, lambda path: export_module(model, inputs, shapes or {}, path))
    if isinstance(model, str | os.PathLike) and hub.is_pretrained(name := os.fsdecode(model)):
        if name.startswith(hub.PREFIX):
            _require("huggingface_hub", extra="hf")
        found = hub.locate(name)
        if found.is_file():
            return replace(read.read_model(found), label=name), inputs
        _require("torch", "onnxscript", "transformers", extra="hf")
        from sparsec.frontend.pytorch import export_folder

        return _exported(name, lambda path: export_folder(found, name, shapes or {}, path))[0], inputs
    progress.report("reading")
    if (tvm := sys.modules.get("tvm")) and isinstance(model, tvm.IRModule):
        from sparsec.frontend.relax import read_relax

        return read_relax(model), inputs
    return read.read_model(model), inputs  # type: ignore[arg-type, unused-ignore]


def _require(*packages: str, extra: str) -> None:
    if missing := [package for package in packages if not find_spec(package)]:
        raise ToolchainError(
            f"exporting this model needs {', '.join(missing)}; "
            f'run `pip install ".[{extra}]"` in sparsec\'s checkout, or give an ONNX file'
        )


def _exported(label: str, export: Callable[[Path], Feeds | None]) -> tuple[Source, Feeds | None]:
    progress.report("exporting")
    path = Path(tempfile.mkdtemp(prefix="sparsec-"), "model.onnx")

    def release() -> None:
        source.release()

    # onnxruntime reads the file again, so it lasts as long as `release` does, which every copy of the Source holds.
    weakref.finalize(release, shutil.rmtree, path.parent, ignore_errors=True)
    feeds = export(path)
    source = read.read_model(path)
    return replace(source, label=label, release=release), feeds
