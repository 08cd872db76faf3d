"""A module's shared library, opened in this process."""

import _ctypes
import ctypes
import math
import struct
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sparsec import hardware
from sparsec.errors import InputError, ModuleError
from sparsec.runtime.manifest import WEIGHTS, Manifest, Variant
from sparsec.runtime.storage import Stored
from sparsec.runtime.watch import Watch

ON_HOST, ON_DEVICE = 0, 1
_BAD_INPUT, _STOPPED = 1, 4


class Lent(tuple[int, ...]):
    """The request's words for a cache that a call extends in place: its address, minus its room, then its sizes."""


def refusal(variant: Variant) -> str | None:
    """Why this machine cannot run the variant."""
    if variant.triple != hardware.host_triple():
        return f"it was compiled for {variant.triple}, and this machine is {hardware.host_triple()}"
    if missing := [feature for feature in variant.features if feature not in hardware.host_features()]:
        return f"it was compiled for {variant.arch}, and this processor lacks {', '.join(missing)}"
    return None


def choose_variant(manifest: Manifest) -> Variant:
    """The fastest that this machine can run, or else the one that asks least of it."""
    return next((variant for variant in manifest.variants if not refusal(variant)), manifest.variants[-1])


class Library:
    def __init__(self, stored: Stored, variant: Variant, threads: int) -> None:
        if reason := refusal(variant):
            raise ModuleError(f"cannot run {stored.folder or 'the module'}: {reason}; compile it for this machine")
        self.exports = exports = _open(stored, variant.library)
        pointer = ctypes.c_void_p
        exports.sparsec_module_open.argtypes = [pointer, ctypes.c_int64, ctypes.c_int]
        exports.sparsec_module_open.restype = pointer
        exports.sparsec_module_run.argtypes = [pointer] * 4
        if variant.decoder:
            exports.sparsec_module_step.argtypes = [*[pointer] * 4, ctypes.c_int64]
        if stored.manifest.overridable:
            exports.sparsec_module_feed.argtypes = [pointer] * 5
        exports.sparsec_module_recycle.argtypes = [pointer, ctypes.c_int64, pointer]
        exports.sparsec_module_recycle.restype = None
        exports.sparsec_module_close.argtypes = [pointer]
        exports.sparsec_module_close.restype = None
        exports.sparsec_module_error.restype = ctypes.c_char_p
        weights = np.frombuffer(stored.contents[WEIGHTS], np.uint8)
        self.handle = exports.sparsec_module_open(weights.ctypes.data, weights.size, threads)
        if not self.handle:
            raise ModuleError(self._last_error())
        # Not at exit: a daemon thread may still be inside a call.
        weakref.finalize(self, _close, exports, self.handle, weights).atexit = False
        self._reply = struct.Struct(f"{sum(2 + len(port.shape) for port in stored.manifest.outputs)}q")
        self._reply_buffer = ctypes.c_char * self._reply.size
        self.can_trim = hasattr(exports, "sparsec_module_trim")  # format 1 has neither this nor a watch
        self.watch(threading.main_thread())

    def watch(self, thread: threading.Thread, deadline: float = math.inf) -> None:
        """A signal's exception then stops this thread's calls, and so does the deadline, with a TimeoutError."""
        self._watch = Watch(thread, deadline)
        if hasattr(self.exports, "sparsec_module_watch"):
            addresses = map(ctypes.c_void_p, (self.handle, thread.ident))
            self.exports.sparsec_module_watch(*addresses, self._watch.poll)

    def run(
        self, request: Sequence[int], marks: np.ndarray | None, last: int | None = None, overrides: Sequence[int] = ()
    ) -> tuple[int, ...]:
        """Both the request and the reply hold each tensor's address, location and sizes. ctypes releases the GIL."""
        reply = self._reply_buffer()
        words = struct.pack(f"{len(request)}q", *request)
        arguments = self.handle, words, reply, None if marks is None else marks.ctypes
        if overrides:
            status = self.exports.sparsec_module_feed(*arguments, struct.pack(f"{len(overrides)}q", *overrides))
        elif last is None:
            status = self.exports.sparsec_module_run(*arguments)
        else:
            status = self.exports.sparsec_module_step(*arguments, last)
        if status == _STOPPED:
            spent = self._watch
            self.watch(spent.thread, spent.deadline)
            raise spent.raised.pop()
        if status != 0:
            raise (InputError if status == _BAD_INPUT else ModuleError)(self._last_error())
        return self._reply.unpack(reply)

    def _last_error(self) -> str:
        return self.exports.sparsec_module_error().decode(errors="replace")


def _open(stored: Stored, name: str) -> ctypes.CDLL:
    """A module that has no folder, or one where code may not run, is opened from a temporary copy."""
    if stored.folder:
        try:
            return ctypes.CDLL(str(stored.folder / name))
        except OSError:
            pass
    import tempfile

    try:
        with tempfile.TemporaryDirectory(prefix="sparsec-") as folder:
            copy = Path(folder, name)
            copy.write_bytes(stored.contents[name])
            return ctypes.CDLL(str(copy))
    except OSError as error:
        if "GLIBC_" in str(error):
            advice = "it was linked on a newer Linux, so compile it on one no newer than this"
        else:
            advice = "if the temporary folder is full or noexec, set TMPDIR"
        raise ModuleError(f"cannot open the module's library: {error}; {advice}") from error


def _close(exports: ctypes.CDLL, handle: int, weights: np.ndarray) -> None:
    """Takes the weights only to keep them mapped until now."""
    exports.sparsec_module_close(handle)
    _ctypes.dlclose(exports._handle)
