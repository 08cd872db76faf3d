"""Load and run modules that sparsec compiled. It needs only numpy."""

import sys

if sys.platform != "linux":
    raise ImportError(f"a sparsec module runs only on Linux, and this is {sys.platform}; use WSL or a container")

from sparsec_runtime.errors import InputError, ModelError, ModuleError, OptionError, SparsecError
from sparsec_runtime.runtime.conversation import Conversation
from sparsec_runtime.runtime.generation import generate
from sparsec_runtime.runtime.module import Module, load

__all__ = [
    "Conversation",
    "InputError",
    "ModelError",
    "Module",
    "ModuleError",
    "OptionError",
    "SparsecError",
    "generate",
    "load",
]
