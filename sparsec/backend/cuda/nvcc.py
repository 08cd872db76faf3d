"""NVIDIA's compiler, which turns CUDA source into machine code for each architecture, and PTX for later ones."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from sparsec.errors import OptionError, ToolchainError
from sparsec.hardware import Gpu
from sparsec.runtime.cache import cached

_OLDEST = 12050  # the first with mma.sp::ordered_metadata
_HARMLESS = "177,186,550,1046"  # warnings of unused variables, idle comparisons and rounded constants


@dataclass(frozen=True)
class Binary:
    fatbin: bytes
    ptx: str
    report: str  # what ptxas says of each kernel's registers, spills and shared memory


def find_nvcc() -> str:
    homes = [*filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))]
    for name in (*(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"):
        if path := shutil.which(name):
            return path
    raise ToolchainError(
        "compiling for a GPU needs nvcc, which was not found; "
        "install the CUDA toolkit (12.5 or later), and put nvcc on PATH or set CUDA_HOME"
    )


@cache
def version(nvcc: str) -> int:
    """As the driver counts: 13000 is 13.0."""
    found = re.search(r"release (\d+)\.(\d+)", _run([nvcc, "--version"]))
    if not found or (number := int(found[1]) * 1000 + int(found[2]) * 10) < _OLDEST:
        raise ToolchainError(f"{nvcc} is {found[0] if found else 'of no known release'}; install CUDA 12.5 or later")
    return number


def check(gpu: Gpu) -> None:
    """Fail now if compiling would fail for want of a tool."""
    nvcc = find_nvcc()
    version(nvcc)
    known = _architectures(nvcc)
    for name in gpu.architectures:
        if name.removesuffix("a") not in known:
            raise OptionError(f"{nvcc} does not know the GPU architecture {name!r}; choose from {', '.join(known)}")


def compile_source(source: str, gpu: Gpu) -> Binary:
    nvcc = find_nvcc()
    # One PTX serves all: the oldest architecture's. It is left uncompressed, so that `strings` shows it.
    virtual = gpu.architectures[0].replace("sm", "compute")
    virtual = virtual if gpu.has_wgmma else virtual.removesuffix("a")
    machines = [name if gpu.has_wgmma else name.removesuffix("a") for name in gpu.architectures]
    flags = [f"-gencode=arch={virtual},code=[{','.join(dict.fromkeys([*machines, virtual]))}]", "--no-compress"]
    flags += ["-fatbin", "-std=c++17", "-Xptxas=-v", f"-diag-suppress={_HARMLESS}", "--keep"]

    def make() -> bytes:
        with tempfile.TemporaryDirectory(prefix="sparsec-") as folder:
            Path(folder, "kernels.cu").write_text(source)
            report = _run([nvcc, *flags, "kernels.cu", "-o", "out.fatbin"], folder)
            texts = {"ptx": next(Path(folder).glob("*.ptx")).read_text(), "report": report}
            return json.dumps(texts).encode() + b"\n" + Path(folder, "out.fatbin").read_bytes()

    texts, _, fatbin = cached((nvcc, str(version(nvcc)), *flags, source), make).partition(b"\n")
    return Binary(fatbin, **json.loads(texts))


@cache
def _architectures(nvcc: str) -> list[str]:
    listed = _run([nvcc, "--list-gpu-code"]).split()
    return sorted((name for name in listed if int(name[3:]) >= 80), key=lambda name: int(name[3:]))


def _run(command: Sequence[str], folder: str | None = None) -> str:
    try:
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError as error:
        raise ToolchainError(f"cannot run {command[0]}: {error.strerror}") from error
    said = (done.stdout + done.stderr).decode(errors="replace")
    if done.returncode != 0:
        raise ToolchainError(f"{command[0]} failed; it needs a C++ compiler that it supports. It said: {said[-1500:]}")
    return said
