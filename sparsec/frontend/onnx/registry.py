"""Which function imports which ONNX operator. Every module of `operators` is loaded, and registers its own."""

import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from sparsec.frontend.onnx import operators

if TYPE_CHECKING:
    from sparsec.frontend.onnx.node import Node

MICROSOFT = "com.microsoft"

Converter = Callable[["Node"], Any]
_Function = TypeVar("_Function", bound=Converter)

_converters: dict[tuple[str, str], list[Converter]] = defaultdict(list)
EXPLANATIONS: dict[tuple[str, str], str] = {}  # for operators that are left out on purpose: why, and the way out


def operator(*op_types: str, domain: str = "", first: bool = False) -> Callable[[_Function], _Function]:
    """Register a function from a `Node` to its output, or to a tuple of its outputs.

    It may return NotImplemented, and the next one is tried, and last the operator's ONNX function body. One that
    is registered with `first` goes before the others.
    """

    def register(function: _Function) -> _Function:
        for op_type in op_types:
            found = _converters[domain, op_type]
            found.insert(0 if first else len(found), function)
        return function

    return register


@cache
def converters() -> Mapping[tuple[str, str], list[Converter]]:
    """By domain and type."""
    for module in pkgutil.iter_modules(operators.__path__):
        importlib.import_module(f"{operators.__name__}.{module.name}")
    return _converters
