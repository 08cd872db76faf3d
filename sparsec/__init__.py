"""Compile pruned ONNX models into small, fast modules.

The compiler and the tools are imported when they are first used, so that `load` needs only numpy.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if sys.platform != "linux":
    raise ImportError(
        f"sparsec runs only on Linux, and this is {sys.platform}. On Windows, use it under WSL (`wsl --install`); "
        "on macOS or Windows, in a container such as `docker run -it python:3.12 bash`"
    )

from sparsec.errors import (
    InputError,
    ModelError,
    ModuleError,
    OptionError,
    SparsecError,
    SparsecWarning,
    ToolchainError,
    UnsupportedError,
    VerificationError,
)
from sparsec.runtime.conversation import Conversation
from sparsec.runtime.generation import generate
from sparsec.runtime.module import Module, load
from sparsec.version import __version__ as __version__

if TYPE_CHECKING:
    from sparsec.compiler import compile
    from sparsec.runtime.standalone.session import session
    from sparsec.tools.analyze import analyze
    from sparsec.tools.benchmark import benchmark
    from sparsec.tools.compress import compress
    from sparsec.tools.profile import profile
    from sparsec.tools.prune import prune

_TOOLS = ("analyze", "benchmark", "compress", "profile", "prune")
_LAZY = {"compile": "sparsec.compiler", "session": "sparsec.runtime.standalone.session"}
_LAZY |= {name: f"sparsec.tools.{name}" for name in _TOOLS}

__all__ = [
    "Conversation",
    "InputError",
    "ModelError",
    "Module",
    "ModuleError",
    "OptionError",
    "SparsecError",
    "SparsecWarning",
    "ToolchainError",
    "UnsupportedError",
    "VerificationError",
    "analyze",
    "benchmark",
    "compile",
    "compress",
    "generate",
    "load",
    "profile",
    "prune",
    "session",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'sparsec' has no attribute {name!r}")
    hook = sys.excepthook
    try:
        return getattr(import_module(_LAZY[name]), name)
    finally:
        sys.excepthook = hook  # importing TVM installs one of its own


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
