"""What a module's folder needs to run where sparsec is not installed: a C library, a Python package, an ONNX file."""

import re
from pathlib import Path

from sparsec import hardware
from sparsec.runtime import toolchain
from sparsec.runtime.manifest import Manifest
from sparsec.runtime.standalone.onnx_file import onnx_file

C_LIBRARY, ONNX_FILE = "lib/libsparsec.so", "model.onnx"

_HERE = Path(__file__).parent
_PACKAGE = _HERE.parent.parent
_VERBATIM = _HERE / "files"
_LOADER_NAME = "sparsec_runtime"  # not "sparsec", so that it never hides an installed compiler
_FOR_COMPILING = ("cache", "input_files", "toolchain")


def standalone_files(manifest: Manifest, triple: str) -> dict[str, bytes]:
    """By their names in the module's folder."""
    paths = sorted(path for path in _VERBATIM.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    files = {path.relative_to(_VERBATIM).as_posix(): path.read_bytes() for path in paths}
    return files | _python_loader() | {C_LIBRARY: c_library(triple), ONNX_FILE: onnx_file(manifest)}


def feature_macros() -> list[str]:
    """The compiler's flags that give loader/machine.c the tables of `hardware`."""
    x86 = (f'{{"{name}", {", ".join(map(str, place))}}}' for name, place in hardware.X86_FEATURES.items())
    arm = (f'{{"{name}", {bit}}}' for name, bit in hardware.ARM_FEATURES.items())
    return [f"-DX86_FEATURES={', '.join(x86)}", f"-DARM_FEATURES={', '.join(arm)}"]


def c_library(triple: str) -> bytes:
    headers, macros = _VERBATIM / "include", feature_macros()
    objects = [toolchain.compile_c(source, triple, headers, macros) for source in sorted(_HERE.glob("loader/*.c"))]
    return toolchain.link(objects, "sparsec_*; RegisterCustomOps", triple, ["-Wl,-soname,libsparsec.so,-Bsymbolic"])


def _python_loader() -> dict[str, bytes]:
    """sparsec's own runtime under another name, so that both check and run a module alike."""
    sources = [_PACKAGE / "errors.py", _PACKAGE / "hardware.py", *sorted(_HERE.parent.glob("*.py"))]
    return {
        f"python/{_LOADER_NAME}/{path.relative_to(_PACKAGE).as_posix()}": _renamed(path.read_text("utf-8")).encode()
        for path in sources
        if path.stem not in _FOR_COMPILING
    }


def _renamed(source: str) -> str:
    return re.sub(r"^(\s*from) sparsec\b", rf"\1 {_LOADER_NAME}", source, flags=re.MULTILINE)
