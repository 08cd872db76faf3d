"""The PrimFuncs that a module calls, and the raw C signature that each is given."""

import re

import tvm
import tvm_ffi
from tvm import tirx

from sparsec.errors import UnsupportedError
from sparsec.schedules.tir import content_symbol


class Functions:
    """Collects, by symbol, the functions that the host function reaches."""

    def __init__(self, module: tvm.IRModule) -> None:
        self._module = module
        self._by_symbol = {
            str(function.attrs["global_symbol"]): function
            for function in module.functions.values()
            if isinstance(function, tirx.PrimFunc) and "global_symbol" in function.attrs
        }
        self._adopted: dict[tvm_ffi.StructuralKey, str] = {}
        self.needed: dict[str, tirx.PrimFunc] = {}

    def adopt(self, name: tvm.ir.GlobalVar) -> tuple[str, tirx.PrimFunc]:
        """Give a function of `call_tir` a symbol that follows its contents, so that equal ones share their code."""
        function = self._module[name].without_attr("global_symbol")
        key = tvm_ffi.StructuralKey(function)  # type: ignore[call-arg]  # its stub is wrong
        if key not in self._adopted:
            family = re.sub(r"\W|\d+$", "", name.name_hint, flags=re.ASCII)[:48]
            symbol = content_symbol(family, function)
            self._adopted[key] = symbol
            self._by_symbol[symbol] = function.with_attr("global_symbol", symbol)
        return self._adopted[key], function

    def need(self, symbol: str) -> None:
        if symbol in self.needed:
            return
        if symbol not in self._by_symbol:
            raise UnsupportedError(f"the kernel {symbol} is called, but the module does not hold it")
        self.needed[symbol] = self._by_symbol[symbol]
        for name in _strings(self.needed[symbol]):
            if name in self._by_symbol:
                self.need(name)


def takes_buffers(function: tirx.PrimFunc) -> bool:
    """True of a function of `call_tir`; false of one from `schedules.tir`."""
    return any(isinstance(parameter.ty, tirx.BufferType) for parameter in function.params)


def size_sources(function: tirx.PrimFunc) -> dict[tirx.Var, tuple[int, int]]:
    """The sizes that only a buffer's shape defines, each with that parameter's position and axis."""
    passed = set(function.params)
    sources: dict[tirx.Var, tuple[int, int]] = {}
    for position, parameter in enumerate(function.params):
        if isinstance(parameter.ty, tirx.BufferType):
            for axis, size in enumerate(parameter.ty.shape):
                if isinstance(size, tirx.Var) and size not in passed:
                    sources.setdefault(size, (position, axis))
    return sources


def with_raw_signature(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """`int32 f(a pointer for each buffer, scalars as they are, then the sizes of size_sources)`."""
    parameters, declarations = [], []
    for parameter in function.params:
        if isinstance(parameter.ty, tirx.BufferType):
            parameters.append(tirx.Var(parameter.name, tvm.ir.PointerType(parameter.ty.dtype, "global")))
            declarations.append(tirx.DeclBuffer(parameter, data=parameters[-1]))
        else:
            parameters.append(parameter)
    body = function.body
    for name, value in (("device_id", 0), ("device_type", 1)):  # TVM asks for them to allocate scratch
        body = tirx.AttrStmt("default", name, tirx.const(value, "int32"), body)
    body = tirx.SeqStmt([*declarations, body, tirx.Return(tirx.const(0, "int32"))])
    raw = tirx.PrimFunc([*parameters, *size_sources(function)], body, tvm.ir.PrimType("int32"), function.attrs)
    return raw.with_attr("calling_conv", 0)


def _strings(function: tirx.PrimFunc) -> list[str]:
    found: list[str] = []
    tvm_ffi.structural_walk(function.body, (tvm.ir.StringImm, lambda text: found.append(str(text.value))))
    return found
