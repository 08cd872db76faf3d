"""The inputs that a model is analysed, profiled or timed on."""

from collections.abc import Mapping, Sequence
from typing import Any

from sparsec.errors import OptionError, UnsupportedError
from sparsec.frontend.onnx.source import Source
from sparsec.options import Options
from sparsec.runtime.module import Module, why_not_runnable
from sparsec.tools import words
from sparsec.verify import generate_inputs, sizes
from sparsec.verify.uses import Uses

_ROWS = sizes.TYPICAL.length


def options_of(arguments: Mapping[str, Any]) -> Options:
    """From the keyword arguments that a tool shares with `sparsec.compile`."""
    if unknown := [name for name in arguments if name not in Options.__dataclass_fields__]:
        raise OptionError(f"unknown argument {unknown[0]!r}; the compiler's are those of sparsec.compile")
    return Options(**arguments)


def typical_shapes(source: Source, given: Mapping[str, Sequence[int]]) -> sizes.Shapes:
    """One sequence of 128 tokens, or one image. A model that takes plain rows of features gets 128 of them."""
    return next(sizes.guesses(Uses(source), _with_rows(source, given), sizes.TYPICAL))


def inputs_for(
    source: Source, module: Module, shapes: Mapping[str, Sequence[int]], given: Mapping[str, Any] | None
) -> Mapping[str, Any]:
    """Inputs that the module is known to accept: the user's, or else generated ones."""
    if reason := why_not_runnable(module):
        raise UnsupportedError(f"the module cannot be timed on this machine: {reason}")
    if given is not None:
        module.run(None, given)
        return given
    _check_shapes(module, shapes)
    fixed = {port.name: port.shape for port in module.get_inputs() if all(isinstance(size, int) for size in port.shape)}
    return generate_inputs(source, _with_rows(source, {**fixed, **shapes}), trial=lambda feeds: module.run(None, feeds))


def shapes_of(feeds: Mapping[str, Any]) -> sizes.Shapes:
    return {name: tuple(getattr(value, "shape", ())) for name, value in feeds.items()}


def _check_shapes(module: Module, shapes: Mapping[str, Sequence[int]]) -> None:
    taken = {port.name: port.shape for port in module.get_inputs()}
    for name, shape in shapes.items():
        if name not in taken:
            raise OptionError(f"{name!r} is not an input; the inputs are {list(taken)}")
        pairs = zip(taken[name], shape, strict=False)
        if len(shape) != len(taken[name]) or any(isinstance(own, int) and own != size for own, size in pairs):
            raise OptionError(f"the module takes {name!r} as {words.shape(taken[name])}, not {words.shape(shape)}")


def _with_rows(source: Source, given: sizes.Declared) -> sizes.Declared:
    tables = [port for port in source.inputs if port.shape and len(port.shape) == 2 and "float" in port.dtype]
    plain = all(
        port.shape is not None and all(isinstance(size, int) for size in port.shape[1:]) for port in source.inputs
    )
    if given or not plain or any(len(port.shape or ()) > 2 for port in source.inputs):
        return given
    return {port.name: (_ROWS, None) for port in tables}
