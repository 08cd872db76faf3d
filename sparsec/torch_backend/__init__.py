"""`torch.compile(model, backend="sparsec")`. PyTorch finds `backend` through the package's entry point."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from sparsec.errors import OptionError
from sparsec.options import Options
from sparsec.torch_backend.runner import Runner

_SET_BY_PYTORCH = ("input_shapes", "sparse_inputs")


def backend(
    graph: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str = ""
) -> Callable[..., Sequence[Any]]:
    """`options` are the arguments of `sparsec.compile`. The "max-autotune" modes stand for `tune`."""
    known = [name for name in Options.__dataclass_fields__ if name not in _SET_BY_PYTORCH]
    if unknown := [name for name in options or () if name not in known]:
        raise OptionError(f"sparsec has no option {unknown[0]!r} under torch.compile; it has {', '.join(known)}")
    defaults = {"threads": torch.get_num_threads(), "tune": mode.startswith("max-autotune")}
    return Runner(graph, examples, Options(**defaults | dict(options or {})))
