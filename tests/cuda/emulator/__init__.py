"""Run CUDA modules on the CPU.

g++ compiles the very source that nvcc would, and a stand-in for the driver runs it. Everything else is the product:
the passes, the host code, and the C runtime with its streams and graphs.
"""

import ctypes
import hashlib
import itertools
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from sparsec.backend.cuda import nvcc

_HERE = Path(__file__).parent
_SANITISED = ("-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0", "-fno-strict-aliasing")
_ASSEMBLY = re.compile(r'asm(?: volatile)?\(((?:\s*"[^"]*")+)(.*?)\);', re.DOTALL)
_OPERAND = re.compile(r'"([=+]?)[a-z]"\(((?:[^()]|\([^()]*\))*)\)')


def cuda_headers() -> Path:
    """The folder of cuda.h, as nvcc reports it."""
    command = [nvcc.find_nvcc(), "--dryrun", "-x", "cu", "-E", "-"]
    said = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stderr
    return Path(re.search(r'INCLUDES="-I([^"]+)"', said)[1])


class Emulator:
    def __init__(self, folder: Path):
        self._folder, self._targets = folder, []
        self.driver_path = folder / "libemulator.so"
        flags = ["-O1", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-ffp-contract=off", f"-I{cuda_headers()}"]
        unit = "".join(f'#include "{path}"\n' for path in sorted(_HERE.glob("*.cc")))
        _gxx([*flags, "-shared", "-xc++", "-", "-o", self.driver_path], unit)
        self._driver = ctypes.CDLL(str(self.driver_path))
        self._driver.emu_allocate.restype = self._driver.emu_other_stream.restype = ctypes.c_void_p

    def variable(self, name: str) -> ctypes.c_long:
        """One of the settings and counters of driver.cc."""
        return ctypes.c_long.in_dll(self._driver, f"emu_{name}")

    def compile_source(self, source: str, _gpu) -> nvcc.Binary:
        """Stands in for `nvcc.compile_source`."""
        library = self._folder / f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.so"
        if not library.exists():
            compiled = library.with_suffix(".o")
            header = ["-include", _HERE / "cuda_on_cpu.h"]
            _gxx(["-Og", "-w", *_SANITISED, *header, "-c", "-xc++", "-", "-o", compiled], for_cpu(source))
            _gxx(["-shared", "-Wl,-z,defs", compiled, self.driver_path, "-o", library])
        return nvcc.Binary(bytes(library), "", "")

    def tensor(self, array: np.ndarray, offset: int = 0) -> "DeviceTensor":
        """A copy in the emulated GPU's memory, which starts this many bytes into its allocation."""
        start = self._driver.emu_allocate(ctypes.c_size_t(array.nbytes + offset))
        layout = {"data": (start + offset, False), "shape": array.shape, "typestr": array.dtype.str, "version": 3}
        view = np.asarray(SimpleNamespace(__array_interface__=layout))
        view[...] = array
        return DeviceTensor(view)

    def other_stream(self) -> int:
        """Like PyTorch's, it does not wait for the default stream."""
        return self._driver.emu_other_stream()

    def read_later(self, stream: int, tensor: np.ndarray, into: np.ndarray) -> None:
        """Queue a copy, which is made only when someone waits for the stream."""
        self._targets.append(into)
        words = stream, into.ctypes.data, tensor.ctypes.data, tensor.nbytes
        self._driver.emu_read_later(*map(ctypes.c_void_p, words))


class DeviceTensor:
    """What torch or cupy would give: a DLPack producer on a CUDA device."""

    def __init__(self, view: np.ndarray, device: int = 0):
        self.view, self.device = view, device

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, stream):
        assert stream == 1
        return with_device(self.view.__dlpack__(), 2, self.device)[0]


def with_device(capsule, kind: int, number: int):
    """Overwrite a capsule's DLDevice, which follows its data pointer. Gives the capsule and what it said before."""
    opener = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    device = (ctypes.c_int32 * 2).from_address(
        opener(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor") + 8
    )
    before = tuple(device)
    device[:] = kind, number
    return capsule, before


def for_cpu(source: str) -> str:
    """cuda_on_cpu.h replaces TVM's preamble. Only what C++ cannot say is rewritten: inline PTX and shared memory."""
    numbers = itertools.count()
    source = source[max(source.find("#define SPARSEC_INLINE"), 0) :]
    source = re.sub(
        r"extern __shared__ __align__\((\d+)\) (\w+) (\w+)\[\];", r"\2* \3 = (\2*)emu_dynamic_shared(\1);", source
    )
    source = re.sub(
        r"__shared__ alignas\(\d+\) (\w+) (\w+)\[(\d+)\];",
        lambda m: f"{m[1]}* {m[2]} = ({m[1]}*)emu_static_shared({next(numbers)}, {m[3]} * sizeof({m[1]}));",
        source,
    )
    source = source.replace("\\\n", "")
    for line, name, text in re.findall(r"(#define (SPARSEC_SUM\w+) (.*))", source):
        source = source.replace(line, "").replace(name, text)
    instructions = set()
    source = _ASSEMBLY.sub(lambda match: _call(match, instructions), source)
    declarations = "".join(f'extern "C" void {name}(Operand*);\n' for name in sorted(instructions))
    kernels = sorted(set(re.findall(r"__global__ void \w+\(.*?\) (\w+)\(", source)))
    return declarations + source + "".join(f"\nEMULATE({kernel})" for kernel in kernels)


def _call(assembly: re.Match, instructions: set[str]) -> str:
    """The instruction's function in ptx.cc, with the operands in the order of the instruction's text."""
    name, _, text = "".join(re.findall(r'"([^"]*)"', assembly[1])).rstrip(";").partition(" ")
    if not name:
        return ""
    bound = [f"emu_{'out' if writes else 'in'}({value})" for writes, value in _OPERAND.findall(assembly[2])]
    operands = [bound[int(word[1:])] if word[0] == "%" else f"emu_in({word})" for word in re.findall(r"%?\d+", text)]
    instructions.add(function := "ptx_" + re.sub(r"\W+", "_", name))
    return f"{{ Operand operands[] = {{{', '.join([*operands, '{}'])}}}; {function}(operands); }}"


def _gxx(arguments: list, text: str = "") -> None:
    command = ["g++", "-std=c++17", "-fPIC", *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[:3000]
