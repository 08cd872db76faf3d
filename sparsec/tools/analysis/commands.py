"""The commands that advice can offer for one model, whole and ready to paste."""

import shlex
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from sparsec.frontend.onnx.source import Source
from sparsec.tools.pruning.weights import Weight, find_weights


class Commands:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._model = source.label if isinstance(source.original, Path) else "model.onnx"

    @cached_property
    def weights(self) -> list[Weight]:
        return find_weights(self._source)

    @cached_property
    def prunable(self) -> set[str]:
        """The layers whose weights `prune` can change, and may be advised to."""
        return {weight.name for weight in self.weights if not weight.fixed}

    def run(self, command: str, *flags: str) -> str:
        model = f"./{self._model}" if self._model.startswith("-") else self._model
        return f"`{shlex.join(['sparsec', command, model, *flags])}`"

    def prune(self, sparsity: float, *flags: str, only: Sequence[str] = ()) -> str:
        if not only and all(weight.protection for weight in self.weights):
            only = sorted(self.prunable)[:3]
        output = "pruned-again.onnx" if Path(self._model).name == "pruned.onnx" else "pruned.onnx"
        included = [f"--include={name}" for name in only]
        return self.run("prune", "--sparsity", f"{sparsity:.2g}", *flags, *included, "-o", output)
