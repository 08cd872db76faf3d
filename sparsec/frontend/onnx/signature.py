"""The imported function's parameters: the file's inputs, with the shapes that the user fixed."""

import difflib
from collections.abc import Mapping, Sequence

from tvm import relax

from sparsec.errors import ModelError, OptionError, UnsupportedError
from sparsec.frontend.onnx.sizes import Facts, expression
from sparsec.frontend.onnx.source import Port
from sparsec.frontend.onnx.values import DTYPES, held
from sparsec.ir import Size


def parameters(ports: Sequence[Port], fixed: Mapping[str, Sequence[int]], facts: Facts) -> list[relax.Var]:
    """Dimensions with one name are one size, so fixing it for one input fixes it for all."""
    named: dict[str, Size] = dict(fixed_dimensions(ports, fixed))
    result = []
    for port in ports:
        check_dtype(port, "Input")
        shape = fixed.get(port.name, port.shape)
        if shape is None:
            raise ModelError(f"Input {port.name!r} has no rank in the file. Give its shape with input_shapes.")
        sizes = []
        for axis, size in enumerate(shape):
            if size is None:
                sizes.append(facts.variable(f"{port.name}[{axis}]"))
            elif isinstance(size, str):
                if size not in named:
                    named[size] = facts.variable(size)
                sizes.append(expression(named[size]))
            else:
                sizes.append(expression(int(size)))
        result.append(relax.Var(port.name, relax.TensorType(sizes, port.dtype)))
    return result


def check_dtype(port: Port, role: str) -> None:
    if port.dtype and held(port.dtype) not in DTYPES:
        dtype = "string" if port.dtype == "object" else port.dtype
        raise UnsupportedError(f"{role} {port.name!r} has the type {dtype}, which sparsec cannot compute with.")


def _check_names(ports: Sequence[Port], fixed: Mapping[str, Sequence[int]]) -> None:
    names = [port.name for port in ports]
    for name in fixed:
        if name not in names:
            near = difflib.get_close_matches(name, names, n=1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            listed = ", ".join(map(repr, names))
            raise OptionError(f"input_shapes names {name!r}, which is not an input.{hint} The inputs are {listed}.")


def fixed_dimensions(ports: Sequence[Port], fixed: Mapping[str, Sequence[int]]) -> dict[str, int]:
    _check_names(ports, fixed)
    sizes: dict[str, int] = {}
    setters: dict[str, str] = {}
    for port in ports:
        if port.name not in fixed or port.shape is None:
            continue
        given = [int(size) for size in fixed[port.name]]
        pairs = list(zip(port.shape, given, strict=False))
        if len(given) != len(port.shape) or any(isinstance(own, int) and own != size for own, size in pairs):
            declared = ", ".join("?" if size is None else str(size) for size in port.shape)
            raise OptionError(f"input_shapes gives {port.name!r} the shape {given}, but the file says [{declared}].")
        for own, size in pairs:
            if isinstance(own, str):
                setter = setters.setdefault(own, port.name)
                if sizes.setdefault(own, size) != size:
                    raise OptionError(
                        f"input_shapes makes the dimension {own!r} {sizes[own]} in {setter!r}, "
                        f"but {size} in {port.name!r}."
                    )
    return sizes
