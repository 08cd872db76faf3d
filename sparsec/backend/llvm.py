"""Lower PrimFuncs and compile them to object files with TVM's LLVM back end."""

import ctypes
import os
import resource
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import tvm
from tvm import s_tir, tirx
from tvm.ir.transform import Pass

from sparsec.backend import functions
from sparsec.errors import ToolchainError
from sparsec.hardware import Cpu
from sparsec.runtime.cache import cached
from sparsec.schedules.tir import fingerprint

_ROOM_FOR_AN_OBJECT = 1 << 20
_CLOSE_ON_EXEC = 1


def compile_kernel(function: tirx.PrimFunc, cpu: Cpu) -> bytes:
    """One object a function: TVM promises LLVM that distinct buffers never alias, which inlining would make false."""
    target = llvm_target(cpu)
    return cached((fingerprint(function), str(target), *_recipe()), lambda: _kernel(function, target, "o"))


def assembly(function: tirx.PrimFunc, cpu: Cpu) -> str:
    return _kernel(function, llvm_target(cpu), "s").decode()


def _kernel(function: tirx.PrimFunc, target: tvm.target.Target, kind: str) -> bytes:
    passes = _block_passes() if functions.takes_buffers(function) else _raw_passes()
    return compile_functions({str(function.attrs["global_symbol"]): function}, target, passes, kind)


def compile_host(host: Mapping[str, tirx.PrimFunc], cpu: Cpu) -> bytes:
    """It only passes arguments, so optimising it would gain nothing."""
    return compile_functions(host, llvm_target(cpu, optimisation=0), [])


def compile_functions(
    named: Mapping[str, tirx.PrimFunc], target: tvm.target.Target, passes: Sequence[Pass], kind: str = "o"
) -> bytes:
    """An object file, or assembly for the kind "s"."""
    module = tvm.IRModule({name: function.with_attr("target", target) for name, function in named.items()})
    for step in (*passes, tirx.transform.LowerTVMBuiltin(), tirx.transform.LowerIntrin()):
        module = step(module)
    return _emit(tvm.get_global_func("target.build.llvm")(module, target), kind)


def _emit(compiled: tvm.runtime.Module, kind: str) -> bytes:
    """LLVM ends the process if a write fails, so it writes to memory, where no disk can be full."""
    if 0 <= (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) < _ROOM_FOR_AN_OBJECT:
        raise ToolchainError(f"cannot write compiled code: files are limited to {limit} bytes; raise `ulimit -f`")
    # Not os.memfd_create, which Pythons that are built for old systems lack.
    with os.fdopen(ctypes.CDLL(None).memfd_create(b"sparsec", _CLOSE_ON_EXEC), "rb") as file:
        compiled.write_to_file(f"/proc/self/fd/{file.fileno()}", kind)
        return file.read()


@cache
def llvm_target(cpu: Cpu, optimisation: int = 3) -> tvm.target.Target:
    settings = {"kind": "llvm", "mtriple": cpu.triple, "mcpu": cpu.llvm_cpu, "opt-level": optimisation}
    target = tvm.target.Target(settings | ({"mattr": list(cpu.llvm_features)} if cpu.llvm_features else {}))
    return target.with_host(target)


def _raw_passes() -> list[Pass]:
    """No StorageRewrite: it merges registers of different widths, and then fails on them."""
    return [tirx.transform.FlattenBuffer()]


def _block_passes() -> list[Pass]:
    """The steps of TVM's S-TIR pipeline that concern a CPU, with a raw signature in place of the packed one."""
    return [
        s_tir.transform.CanonicalizeLoop(),
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.StmtSimplify(),
        s_tir.transform.AnnotateIrregularLoop(),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.FlattenBuffer(),
        tirx.transform.BF16ComputeLegalize(),
        s_tir.transform.LoopPartition(),
        tirx.transform.VectorizeLoop(),
        tirx.transform.StorageRewrite(),
        tirx.transform.UnrollLoop(),
        tirx.transform.StmtSimplify(),
        tirx.transform.RemoveNoOp(),
        s_tir.transform.RewriteUnsafeSelect(),
        tirx.transform.Apply(functions.with_raw_signature),
        tirx.transform.BF16StorageLegalize(),
    ]


@cache
def _recipe() -> tuple[str | bytes, ...]:
    """All else that decides a kernel's object."""
    return (tvm.__version__, Path(__file__).read_bytes(), Path(functions.__file__).read_bytes())
