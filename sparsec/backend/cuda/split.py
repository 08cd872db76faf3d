"""Cut a function that holds launches into its host part and its device kernels."""

from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import tirx

from sparsec.backend.code import extern
from sparsec.errors import UnsupportedError
from sparsec.schedules.tir import Expr, content_symbol, symbol_of

_MOST_ARGUMENTS = 500  # as in cuda_state.h; CUDA allows 4 KB of parameters


@dataclass(frozen=True)
class DeviceKernel:
    function: tirx.PrimFunc
    threads: int
    shared_bytes: int  # the dynamic part


class Splitter:
    """Numbers the kernels of all the functions that it is given, and their messages. Equal kernels get one number."""

    def __init__(self) -> None:
        self.kernels: list[DeviceKernel] = []
        self.messages: dict[str, int] = {}
        self._numbers: dict[tvm_ffi.StructuralKey, int] = {}
        self._declarations: dict[tirx.Var, tirx.DeclBuffer] = {}
        self._refusal = tirx.Var("refusal", tvm.ir.PointerType(tvm.ir.PrimType("int64"), "global"))
        self._family = ""

    def host_part(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        self._family = symbol_of(function).rpartition("_")[0]
        return function.with_body(self._visit(function.body))

    def _visit(self, statement: tirx.Stmt) -> tirx.Stmt:
        if isinstance(statement, tirx.SeqStmt):
            return tirx.SeqStmt([self._visit(part) for part in statement.seq])
        if isinstance(statement, tirx.IfThenElse):
            otherwise = None if statement.else_case is None else self._visit(statement.else_case)
            return tirx.IfThenElse(statement.condition, self._visit(statement.then_case), otherwise)
        if isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.SERIAL:
            body = self._visit(statement.body)
            return tirx.For(
                statement.loop_var, statement.min, statement.extent, statement.kind, body, step=statement.step
            )
        if isinstance(statement, tirx.AttrStmt):
            if statement.attr_key == "thread_extent":
                return self._launch(statement)
            return tirx.AttrStmt(statement.node, statement.attr_key, statement.value, self._visit(statement.body))
        if isinstance(statement, tirx.DeclBuffer):
            self._declarations[statement.buffer] = statement
        elif not isinstance(statement, tirx.Bind | tirx.Evaluate | tirx.Return):  # it would touch the GPU's memory
            raise UnsupportedError(f"the operation {self._family} has no CUDA kernel; compile this model for the CPU")
        return statement

    def _launch(self, grid: tirx.AttrStmt) -> tirx.Stmt:
        body = tvm_ffi.structural_map(_with_registers(grid), (tvm.ir.Call, self._report_on_device))
        buffers = [variable for variable in tirx.analysis.undefined_vars(body) if variable in self._declarations]
        body = tirx.SeqStmt([*(self._declarations[buffer] for buffer in buffers), body])
        parameters = list(tirx.analysis.undefined_vars(body))
        if len(parameters) > _MOST_ARGUMENTS:
            raise UnsupportedError(f"the operation {self._family} reads more tensors than one CUDA kernel can take")
        number = self._number(tirx.PrimFunc(parameters, body), int(grid.body.value))
        calls = [extern("sparsec_cuda_argument", self._word(parameter), result="int32") for parameter in parameters]
        calls.append(extern("sparsec_cuda_launch", number, result="int32"))
        return tirx.SeqStmt([tirx.Evaluate(call) for call in calls])

    def _report_on_device(self, call: tvm.ir.Call) -> Expr:
        """`tir.fail` becomes a record in the GPU's memory, which the host reads when the call ends."""
        if not (call.args and isinstance(call.args[0], tvm.ir.StringImm) and call.args[0].value == "sparsec_fail"):
            return call
        number = self.messages.setdefault(str(call.args[1].value), len(self.messages))
        return tirx.call_extern("int32", "sparsec_report", self._refusal, number + 1, call.args[2])

    def _word(self, parameter: tirx.Var) -> Expr:
        if parameter.same_as(self._refusal):
            return extern("sparsec_cuda_refusal")
        if isinstance(parameter.ty, tvm.ir.PointerType):
            return tirx.reinterpret("int64", parameter)
        assert "float" not in str(parameter.ty)
        return parameter.astype("int64")

    def _number(self, function: tirx.PrimFunc, threads: int) -> int:
        key = tvm_ffi.StructuralKey(function)  # type: ignore[call-arg]  # its stub is wrong
        if key not in self._numbers:
            self._numbers[key] = len(self.kernels)
            symbol = f"{content_symbol(self._family, function)}_kernel"
            named = function.with_attr("global_symbol", symbol)
            words = sum(int(buffer.shape[0]) for buffer in _allocations(function.body, "shared.dyn"))
            self.kernels.append(DeviceKernel(named, threads, 4 * words))
        return self._numbers[key]


def _allocations(body: tirx.Stmt, scope: str) -> list[tirx.Buffer]:
    buffers: list[tirx.Buffer] = []
    tvm_ffi.structural_walk(body, (tirx.AllocBuffer, lambda allocation: buffers.append(allocation.buffer)))
    return [buffer for buffer in buffers if buffer.scope() == scope]


def _with_registers(body: tirx.Stmt) -> tirx.Stmt:
    """A `tir.Register` names no scope, which in CUDA would mean the GPU's main memory."""
    local = {old: tirx.decl_buffer(old.shape, old.dtype, "held", scope="local") for old in _allocations(body, "global")}
    return tvm_ffi.structural_map(body, (tirx.Var, lambda variable: local.get(variable, variable)))
