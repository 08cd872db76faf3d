"""The CUDA source of device kernels: TVM's C++ for them, after the PTX helpers that they call."""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import tvm
from tvm import tirx

from sparsec.backend.cuda.split import DeviceKernel
from sparsec.schedules.cuda.device import EXCHANGED
from sparsec.schedules.tir import symbol_of

_KERNEL_CALL = 2  # CallingConv.DEVICE_KERNEL_LAUNCH
_FIRST_KERNEL = 'extern "C" __global__'
_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"
_environment_lock = threading.Lock()


def cuda_source(kernels: Sequence[DeviceKernel]) -> str:
    if not kernels:
        return ""
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
    attributes = {"target": target, "calling_conv": _KERNEL_CALL, "tirx.noalias": True}
    module = tvm.IRModule({symbol_of(kernel.function): kernel.function.with_attrs(attributes) for kernel in kernels})
    with _source_only():
        built = tvm.get_global_func("target.build.cuda")(tirx.transform.LowerIntrin()(module), target)
    # Unless told that one block to a multiprocessor will do, ptxas spills registers to fit more.
    source = re.sub(r"__launch_bounds__\((\d+)\)", r"__launch_bounds__(\1, 1)", built.inspect_source("cuda"))
    # `__restrict__` would let the compiler move an access across the barrier that another block relies on.
    source = source.replace(f"__restrict__ {EXCHANGED}", EXCHANGED)
    header, first, rest = source.partition(_FIRST_KERNEL)
    return f"{header}\n{_helpers(rest)}\n\n{first}{rest}"


def _helpers(kernels: str) -> str:
    """The paragraphs of ptx.cuh that the kernels need. Each comes after those that it calls."""
    first, *paragraphs = Path(__file__).with_name("ptx.cuh").read_text().strip().split("\n\n")
    called, needed = set(re.findall(r"sparsec_\w+", kernels)), []
    for paragraph in reversed(paragraphs):
        if called & set(re.findall(r"SPARSEC_INLINE [\w ]+ (sparsec_\w+)", paragraph)) or "#define max" in paragraph:
            called.update(re.findall(r"sparsec_\w+", paragraph))
            needed.append(paragraph)
    return "\n\n".join([first, *reversed(needed)])


@contextmanager
def _source_only() -> Iterator[None]:
    """On a machine with a GPU, TVM would otherwise compile the source itself, without the helpers."""
    with _environment_lock:
        before = os.environ.get(_SOURCE_ONLY)
        os.environ[_SOURCE_ONLY] = "1"
        try:
            yield
        finally:
            if before is None:
                del os.environ[_SOURCE_ONLY]
            else:
                os.environ[_SOURCE_ONLY] = before
