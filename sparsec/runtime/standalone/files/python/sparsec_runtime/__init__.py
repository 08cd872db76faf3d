"""Load and run modules that sparsec compiled. It needs only numpy."""

from sparsec_runtime.errors import InputError, ModuleError, OptionError, SparsecError
from sparsec_runtime.runtime.module import Module, load

__all__ = ["InputError", "Module", "ModuleError", "OptionError", "SparsecError", "load"]
