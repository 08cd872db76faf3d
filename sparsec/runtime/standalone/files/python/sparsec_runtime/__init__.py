"""Load and run modules that sparsec compiled. It needs only numpy."""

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
