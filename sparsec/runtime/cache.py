"""Compiled objects, kept in this process and on disk under a hash of all that went into them."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

_MOST_BYTES_ON_DISK = 512 << 20
_MOST_IN_MEMORY = 4096
_DIGEST_BYTES = 32


def cached(parts: tuple[str | bytes, ...], make: Callable[[], bytes]) -> bytes:
    """What `make` gave for these parts before, if it is still whole. A cache that cannot be used is done without."""
    return _contents(_Entry(hashlib.sha256(repr(parts).encode()).hexdigest(), [make]))


@dataclass(frozen=True)
class _Entry:
    key: str
    makers: list[Callable[[], bytes]] = field(compare=False)  # emptied, so that the cache holds only the bytes


@lru_cache(_MOST_IN_MEMORY)
def _contents(entry: _Entry) -> bytes:
    folder, make = _folder(), entry.makers.pop()
    contents = _read(folder / entry.key) if folder else None
    if contents is None:
        contents = make()
        if folder:
            _write(folder / entry.key, contents)
    return contents


def cache_root() -> Path | None:
    """None when SPARSEC_CACHE_DIR is set but empty, or there is no home."""
    if (chosen := os.environ.get("SPARSEC_CACHE_DIR")) is not None:
        return Path(chosen) if chosen else None
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sparsec")
    except RuntimeError:
        return None


def _folder() -> Path | None:
    root = cache_root()
    return root and root / "objects"


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        path.touch()
    digest, contents = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return contents if hashlib.sha256(contents).digest() == digest else None


def _write(path: Path, contents: bytes) -> None:
    """A reader that meets a half-written entry sees the wrong digest, and makes its own."""
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _trim_once(path.parent)
        path.write_bytes(hashlib.sha256(contents).digest() + contents)


@cache
def _trim_once(folder: Path) -> None:
    with suppress(OSError), os.scandir(folder) as entries:
        room = _MOST_BYTES_ON_DISK
        for entry in sorted(entries, key=lambda entry: -entry.stat().st_mtime):
            room -= entry.stat().st_size
            if room < 0:
                Path(entry).unlink()
