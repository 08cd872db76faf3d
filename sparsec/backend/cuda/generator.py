"""The objects of a CUDA module's library."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from tvm import tirx

from sparsec import hardware, progress
from sparsec.backend import llvm
from sparsec.backend.cuda import nvcc
from sparsec.backend.cuda.source import cuda_source
from sparsec.backend.cuda.split import Splitter
from sparsec.hardware import Gpu
from sparsec.runtime import toolchain

_RUNTIME_SOURCES = ("cuda_open.c", "cuda_memory.c", "cuda_loans.c", "cuda_launches.c")
_OCTAL = [f"\\{byte:03o}" for byte in range(256)]


class CudaGenerator:
    name = "cuda"

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.arch = gpu.arch

    @property
    def host(self) -> hardware.Cpu:
        """It only passes arguments, so the plainest processor of this machine's kind will do."""
        return next(cpu for cpu in hardware.CPUS.values() if cpu.triple == hardware.host_cpu().triple)

    def compile(self, kernels: Mapping[str, tirx.PrimFunc], dump: Path | None) -> list[bytes]:
        nvcc.check(self._gpu)
        progress.report("generating code")
        splitter = Splitter()
        hosts = {symbol: splitter.host_part(function) for symbol, function in kernels.items()}
        source = cuda_source(splitter.kernels)
        if dump:
            (dump / "kernels.cu").write_text(source)
        progress.report("running nvcc")
        binary = nvcc.compile_source(source, self._gpu)
        if dump:
            (dump / "kernels.ptx").write_text(binary.ptx)
            (dump / "ptxas.txt").write_text(binary.report)
        objects = [llvm.compile_host(hosts, self.host)] if hosts else []
        objects.append(self._image(splitter, binary.fatbin))
        return objects + [toolchain.compile_c(toolchain.NATIVE / name, self.host.triple) for name in _RUNTIME_SOURCES]

    def _image(self, splitter: Splitter, fatbin: bytes) -> bytes:
        """The object that defines the `Image` of cuda_state.h."""
        entries = "".join(
            f'{{"{kernel.function.attrs["global_symbol"]}", {kernel.threads}, {kernel.shared_bytes}}},\n'
            for kernel in splitter.kernels
        )
        messages = "".join(f"{_literal(message.encode())},\n" for message in splitter.messages)
        text = f"""#include "cuda_state.h"
static const char fatbin[] __attribute__((aligned(16))) = {_literal(fatbin)};
static const KernelEntry kernels[] = {{{entries}{{0}}}};
static const char* const messages[] = {{{messages}0}};
const Image sparsec_cuda_image = {{
  fatbin, "{self.arch}", {nvcc.version(nvcc.find_nvcc())}, {len(splitter.kernels)}, kernels, messages}};
"""
        with tempfile.TemporaryDirectory(prefix="sparsec-") as folder:
            Path(folder, "image.c").write_text(text)
            return toolchain.compile_c(Path(folder, "image.c"), self.host.triple)


def _literal(data: bytes) -> str:
    return '"' + "".join(map(_OCTAL.__getitem__, data)) + '"'
