"""Every failure that a user can cause."""


class SparsecError(Exception):
    """The base of all errors that sparsec raises on purpose."""


class ModelError(SparsecError):
    """The ONNX file is missing, broken or inconsistent."""


class UnsupportedError(SparsecError):
    """The model is valid, but uses something that sparsec cannot compile."""


class OptionError(SparsecError):
    """An argument or flag cannot apply."""


class InputError(SparsecError):
    """What was given to `run` has the wrong name, shape, type or value."""


class ModuleError(SparsecError):
    """A compiled module cannot be written, read or run on this machine."""


class ToolchainError(SparsecError):
    """A program that compiling needs is missing, or failed."""


class VerificationError(SparsecError):
    """The module's answers differ from onnxruntime's."""


class SparsecWarning(UserWarning):
    """Something that the user should know, after which the work went on."""
