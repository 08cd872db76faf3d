"""A module's files: read and checked, or written so that a failure leaves the previous module whole."""

import ctypes
import errno
import hashlib
import mmap
import os
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np

from sparsec.errors import ModuleError
from sparsec.runtime.drafts import draft_beside
from sparsec.runtime.manifest import ALIGNMENT, MANIFEST, WEIGHTS, Digest, Manifest, damaged

Contents = bytes | mmap.mmap | memoryview

_LIBRARY = re.compile(r"module-[0-9a-f]{16}\.so")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@dataclass(frozen=True)
class Stored:
    """Holds every file's contents, so that it outlives the folder that it came from."""

    manifest: Manifest
    contents: Mapping[str, Contents]
    folder: Path | None = None

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Callable[..., "Stored"], tuple[Any, ...]]:
        """From protocol 5 the files may travel out of band, so that Ray's workers on one machine share the weights."""
        wrap: Callable[[Contents], object] = pickle.PickleBuffer if int(protocol) >= 5 else bytes
        return _unpickle, (self.manifest.encode(), {name: wrap(data) for name, data in self.contents.items()})


def digest_of(contents: Contents) -> Digest:
    return Digest(len(contents), hashlib.sha256(contents).hexdigest())


def library_name(digest: Digest) -> str:
    """dlopen returns the old library for a name that it has seen, so the name follows the contents."""
    return f"module-{digest.sha256[:16]}.so"


def read(folder: Path) -> Stored:
    """Starts again if the module is replaced meanwhile, which would otherwise look like damage."""
    while True:
        before = _identity(folder)
        try:
            return _read_once(folder)
        except ModuleError:
            if _identity(folder) == before:
                raise


def _identity(folder: Path) -> tuple[int, int] | None:
    try:
        status = (folder / MANIFEST).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _read_once(folder: Path) -> Stored:
    try:
        if not folder.is_dir():
            raise ModuleError(_not_a_folder(folder))
        if not (folder / MANIFEST).is_file():
            raise ModuleError(f"{folder} is not a compiled module: it has no {MANIFEST}")
        manifest = Manifest.decode((folder / MANIFEST).read_bytes(), str(folder))
        contents = {name: _map_checked(folder, name, digest) for name, digest in manifest.files.items()}
    except OSError as error:
        raise ModuleError(f"cannot read {error.filename or folder}: {error.strerror}") from error
    return Stored(manifest, contents, folder.absolute())


def _not_a_folder(path: Path) -> str:
    if not path.exists():
        return f"{path} does not exist"
    return f"{path} is a file, but a compiled module is a folder; `sparsec compile` makes one from an ONNX file"


def _map_checked(folder: Path, name: str, expected: Digest) -> mmap.mmap:
    if not (folder / name).is_file():
        raise damaged(str(folder), name, "is missing")
    with (folder / name).open("rb") as file:
        if (size := os.fstat(file.fileno()).st_size) != expected.bytes:
            raise damaged(str(folder), name, f"has {size} bytes instead of {expected.bytes}")
        # Read, not mapped: pages that no call touches, such as most of an embedding table, stay out of this process.
        if hashlib.file_digest(file, "sha256").hexdigest() != expected.sha256:
            raise damaged(str(folder), name, "has been altered")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _unpickle(text: bytes, buffers: dict[str, Any]) -> Stored:
    contents: dict[str, Contents] = {name: memoryview(buffer) for name, buffer in buffers.items()}
    label = "the pickled module"
    manifest = Manifest.decode(text, label)
    for name, expected in manifest.files.items():
        if digest_of(contents[name]) != expected:
            raise damaged(label, name, "has been altered")
    if np.frombuffer(contents[WEIGHTS], np.uint8).ctypes.data % ALIGNMENT:
        aligned = mmap.mmap(-1, len(contents[WEIGHTS]), flags=mmap.MAP_PRIVATE)
        aligned.write(contents[WEIGHTS])
        contents[WEIGHTS] = aligned
    return Stored(manifest, contents)


def check_destination(folder: Path) -> None:
    """Saving replaces the folder, so it must hold a module and nothing else, or be empty or absent."""
    try:
        if not folder.exists():
            return
        if not folder.is_dir():
            raise ModuleError(f"{folder} is a file, but a compiled module is a folder; choose another path")
        names = [entry.name for entry in folder.iterdir()]
        manifest = _manifest_in(folder)
        # A damaged module counts too, since compiling again is how it is mended.
        if names and not manifest and not any(map(_LIBRARY.fullmatch, names)):
            raise ModuleError(f"{folder} is not a compiled module, so it is left alone; choose another path")
        other = next(_strangers(folder, {MANIFEST, WEIGHTS, *(manifest.extras if manifest else ())}), None)
    except OSError as error:
        raise ModuleError(f"cannot write {folder}: {error.strerror}") from error
    if other:
        raise ModuleError(f"{folder} holds {other}, which is no part of a module; move it, or choose another path")


def _manifest_in(folder: Path) -> Manifest | None:
    try:
        return Manifest.decode((folder / MANIFEST).read_bytes(), str(folder))
    except (OSError, ModuleError):
        return None


def _strangers(folder: Path, ours: set[str], prefix: str = "") -> Iterator[str]:
    for entry in sorted(folder.iterdir()):
        name = prefix + entry.name
        if not entry.is_dir():
            if name not in ours and not _LIBRARY.fullmatch(name):
                yield name
        elif any(own.startswith(name + "/") for own in ours):
            yield from _strangers(entry, ours, name + "/")
        elif not (prefix and entry.name == "__pycache__"):
            yield name


def write(stored: Stored, folder: Path, extras: Mapping[str, bytes]) -> None:
    check_destination(folder)
    files = {**stored.contents, **extras, MANIFEST: replace(stored.manifest, extras=tuple(extras)).encode()}
    try:
        target = folder.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft_beside(target) as draft:
            for name, contents in files.items():
                _write_durably(draft / name, contents)
            _sync(draft)
            _swap(draft, target)
            _sync(target.parent)
    except OSError as error:
        hint = "; if it is a mount point, name a folder inside it" if error.errno in (errno.EBUSY, errno.EXDEV) else ""
        raise ModuleError(f"cannot write {folder}: {error.strerror}{hint}") from error


def _write_durably(path: Path, contents: Contents) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    """Make the folder's list of names outlast a power cut, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _swap(draft: Path, target: Path) -> None:
    """Put the draft in the target's place, in one step where the file system can. The old folder becomes the draft."""
    if not target.exists():
        draft.rename(target)
        return
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
        return
    previous = target.rename(draft.with_name(draft.name.replace(".partial-", ".previous-")))
    try:
        draft.rename(target)
    except BaseException:
        previous.rename(target)
        raise
    previous.rename(draft)
