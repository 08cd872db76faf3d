"""A target's code generator: what turns its kernels into objects for the linker."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from tvm import tirx

from sparsec import hardware, progress
from sparsec.backend import llvm
from sparsec.hardware import Cpu
from sparsec.runtime import toolchain

_MOST_COMPILERS = 8


class Generator(Protocol):
    name: str  # "cpu" or "cuda"
    arch: str

    @property
    def host(self) -> Cpu:
        """It runs the host function."""

    def compile(self, kernels: Mapping[str, tirx.PrimFunc], dump: Path | None) -> list[bytes]:
        """Objects that define each kernel's symbol, and the `device_` functions of runtime/native/module.h."""
        ...


class CpuGenerator:
    name = "cpu"

    def __init__(self, cpu: Cpu) -> None:
        self.arch = cpu.arch
        self.host = cpu

    def compile(self, kernels: Mapping[str, tirx.PrimFunc], dump: Path | None) -> list[bytes]:
        if dump:
            for symbol, kernel in kernels.items():
                (dump / f"{symbol}.s").write_text(llvm.assembly(kernel, self.host))
        objects = []
        workers = ThreadPoolExecutor(min(hardware.usable_cores(), _MOST_COMPILERS))
        try:
            for compiled in workers.map(lambda kernel: llvm.compile_kernel(kernel, self.host), kernels.values()):
                objects.append(compiled)
                progress.report("generating code", len(objects), len(kernels))
        finally:
            workers.shutdown(cancel_futures=True)
        return [*objects, toolchain.compile_c(toolchain.NATIVE / "cpu.c", self.host.triple)]
