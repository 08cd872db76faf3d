"""The imported function's parameters: the file's inputs, with the shapes that the user fixed."""

import difflib
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tvm import relax

from sparsec.errors import ModelError, OptionError, UnsupportedError
from sparsec.frontend.onnx.sizes import Facts, expression
from sparsec.frontend.onnx.source import Port
from sparsec.frontend.onnx.values import DTYPES, held
from sparsec.ir import Size


def parameters(ports: Sequence[Port], fixed: Mapping[str, Sequence[int]], facts: Facts) -> list[relax.Var]:
    """Fixing a named dimension for one input fixes it for the rest. In the usual program, one name is one size."""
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
                if size not in named or (facts.case.general and not isinstance(named[size], int)):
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
    """The names that the given shapes agree on."""
    _check_names(ports, fixed)
    sizes: dict[str, set[int]] = defaultdict(set)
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
                sizes[own].add(size)
    return {name: min(found) for name, found in sizes.items() if len(found) == 1}
