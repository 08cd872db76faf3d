"""A real `onnxruntime.InferenceSession`, whose work is done by a module that this process has open."""

import _ctypes
import ctypes
import os
import shutil
import tempfile
import weakref
from pathlib import Path

from sparsec import hardware
from sparsec.errors import ModuleError, OptionError, ToolchainError
from sparsec.runtime.library import Library
from sparsec.runtime.module import Module, load
from sparsec.runtime.standalone import C_LIBRARY, ONNX_FILE, c_library
from sparsec.runtime.standalone.onnx_file import onnx_file
from sparsec.runtime.storage import Stored

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before onnxruntime is imported, which would upload events

import onnxruntime


def session(module: Module | str | os.PathLike[str], threads: int | None = None) -> onnxruntime.InferenceSession:
    """For a module, or a saved one's folder. It shares the module's code, weights and, without `threads`, its pool."""
    if not isinstance(module, Module):
        module = load(module, threads)
    elif threads is not None:
        module = module.with_threads(threads)
    if sparse := [port.name for port in module.get_inputs() if port.sparse]:
        raise OptionError(f"a session cannot feed the sparse input {sparse[0]!r}; compile without sparse_inputs")
    loan = _Loan(module._stored, module._library())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # the module has a pool of its own
    options.log_severity_level = 4  # or each error is printed as well as raised
    options.add_session_config_entry("sparsec.borrowed", str(loan.address))
    options.register_custom_ops_library(str(loan.folder / "libsparsec.so"))
    opened = onnxruntime.InferenceSession(str(loan.folder / ONNX_FILE), options, providers=["CPUExecutionProvider"])
    opened._sparsec_loan = loan
    return opened


class _Loan:
    """The open module as the C library knows it, and the files that onnxruntime and optimum read again by name."""

    def __init__(self, stored: Stored, library: Library) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="sparsec-"))
        weakref.finalize(self, _remove, self.folder, os.getpid())
        (self.folder / ONNX_FILE).write_bytes(onnx_file(stored.manifest))
        (self.folder / "libsparsec.so").write_bytes(_operator_library(stored))
        try:
            exports = ctypes.CDLL(str(self.folder / "libsparsec.so"))
        except OSError as error:
            raise ModuleError(f"cannot open {error}; if the temporary folder is noexec, set TMPDIR") from error
        exports.sparsec_borrow.argtypes = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p]
        exports.sparsec_borrow.restype = ctypes.c_void_p
        exports.sparsec_last_error.restype = ctypes.c_char_p
        self.address = exports.sparsec_borrow(stored.manifest.encode(), library.exports._handle, library.handle)
        if not self.address:
            raise ModuleError(exports.sparsec_last_error().decode(errors="replace"))
        weakref.finalize(self, _end, exports, self.address, library).atexit = False


def _operator_library(stored: Stored) -> bytes:
    if stored.folder and ONNX_FILE in stored.manifest.extras and (stored.folder / C_LIBRARY).is_file():
        return (stored.folder / C_LIBRARY).read_bytes()
    try:
        return c_library(hardware.host_triple())
    except ToolchainError as error:
        raise ToolchainError(f"a session needs a module that was saved with --standalone, or else {error}") from error


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # not a forked child
        shutil.rmtree(folder, ignore_errors=True)


def _end(exports: ctypes.CDLL, address: int, library: Library) -> None:
    """Takes the module's library only to keep it open until now."""
    exports.sparsec_free(ctypes.c_void_p(address))
    _ctypes.dlclose(exports._handle)
