"""The C compiler, which builds the C runtime and links a module's library."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from sparsec import hardware
from sparsec.errors import ToolchainError
from sparsec.runtime.cache import cached

NATIVE = Path(__file__).with_name("native")

_COMPILE = ("-std=gnu11", "-O2", "-fPIC", "-pthread", "-c")
_LINK = ("-shared", "-pthread", "-s", "-Wl,-z,defs,-z,noexecstack,--gc-sections,--as-needed")
_LIBRARIES = ("-lm", "-ldl")
_CROSS_PACKAGES = {
    "aarch64-linux-gnu": "gcc-aarch64-linux-gnu libc6-dev-arm64-cross",
    "x86_64-linux-gnu": "gcc-x86-64-linux-gnu libc6-dev-amd64-cross",
}


def find_compiler(triple: str) -> tuple[str, ...]:
    native = triple == hardware.host_triple()
    variable = "CC" if native else f"CC_{triple.replace('-', '_')}"
    if command := shlex.split(os.environ.get(variable, "")):
        candidates = [command]
    else:
        candidates = [["cc"], ["gcc"], ["clang"]] if native else [[f"{triple}-gcc"]]
    for program, *flags in candidates:
        if path := shutil.which(program):
            return (path, *flags)
    package = "gcc libc6-dev" if native else _CROSS_PACKAGES[triple]
    raise ToolchainError(
        f"compiling needs a C compiler and linker, and {candidates[0][0]} was not found; "
        f"install one (`apt install {package}`), or name it in {variable}"
    )


def compile_c(source: Path, triple: str, headers: Path = NATIVE, flags: Sequence[str] = ()) -> bytes:
    """The object file of a C file, which may include the headers beside it and those in the given folder."""
    compiler = find_compiler(triple)

    def make() -> bytes:
        with tempfile.TemporaryDirectory(prefix="sparsec-") as folder:
            _run([*compiler, *_COMPILE, *flags, f"-I{headers}", str(source), "-o", "out.o"], folder)
            return Path(folder, "out.o").read_bytes()

    return cached((_identity(compiler), *_COMPILE, *flags, *_texts(source, headers)), make)


def link(objects: Sequence[bytes], exports: str, triple: str, flags: Sequence[str] = ()) -> bytes:
    """A shared library that shows only the symbols that match the pattern `exports`."""
    compiler = find_compiler(triple)
    with tempfile.TemporaryDirectory(prefix="sparsec-") as folder:
        names = [f"{number}.o" for number in range(len(objects))]
        for name, contents in zip(names, objects, strict=True):
            Path(folder, name).write_bytes(contents)
        Path(folder, "exports").write_text(f"{{ global: {exports}; local: *; }};")
        _run([*compiler, *_LINK, *flags, "-Wl,--version-script=exports", *names, *_LIBRARIES, "-o", "out.so"], folder)
        return Path(folder, "out.so").read_bytes()


@cache
def _identity(compiler: tuple[str, ...]) -> str:
    program = Path(compiler[0]).resolve()
    return repr((compiler, str(program), program.stat().st_mtime))


@cache
def _texts(source: Path, headers: Path) -> tuple[bytes, ...]:
    included = sorted({*headers.glob("*.h"), *source.parent.glob("*.h")})
    return tuple(path.read_bytes() for path in (source, *included))


def _run(command: list[str], folder: str) -> None:
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode != 0:
        said = done.stderr.decode(errors="replace").strip()[-1500:]
        raise ToolchainError(
            f"{command[0]} failed; it needs a linker and the C library's headers "
            f"(`apt install gcc binutils libc6-dev`), and room in the temporary folder. It said: {said}"
        )
