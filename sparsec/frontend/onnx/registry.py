"""Which function imports which ONNX operator. Every module of `operators` is searched for them."""

import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from types import FunctionType, MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from sparsec.frontend.onnx import operators

if TYPE_CHECKING:
    from sparsec.frontend.onnx.node import Node

MICROSOFT = "com.microsoft"
_MARK = "imports_operators"

Converter = Callable[["Node"], Any]
_Function = TypeVar("_Function", bound=Converter)


def operator(*op_types: str, domain: str = "", first: bool = False) -> Callable[[_Function], _Function]:
    """Mark a top-level function from a `Node` to its output, or to a tuple of its outputs.

    It may return NotImplemented, and the next one is tried, and last the operator's ONNX function body. One that
    is marked with `first` goes before the others.
    """

    def mark(function: _Function) -> _Function:
        vars(function).setdefault(_MARK, []).extend(((domain, op_type), first) for op_type in op_types)
        return function

    return mark


@cache
def converters() -> Mapping[tuple[str, str], list[Converter]]:
    """By domain and type."""
    found: dict[tuple[str, str], list[Converter]] = defaultdict(list)
    for listed in pkgutil.iter_modules(operators.__path__):
        module = importlib.import_module(f"{operators.__name__}.{listed.name}")
        for function in vars(module).values():
            if isinstance(function, FunctionType) and function.__module__ == module.__name__:
                for key, first in getattr(function, _MARK, ()):
                    found[key].insert(0 if first else len(found[key]), function)
    return MappingProxyType(dict(found))
