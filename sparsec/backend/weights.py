"""weights.bin: each distinct constant once, aligned for vector loads."""

import hashlib
import mmap
from typing import IO

import numpy as np

from sparsec.runtime.manifest import ALIGNMENT, Digest


class Weights:
    """Writes each constant as it comes, so that the model is never held in memory a second time."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = 0
        self._hash = hashlib.sha256()
        self._offsets: dict[bytes, int] = {}

    def add(self, array: np.ndarray) -> int:
        """The offset of these values."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        key = hashlib.sha256(data).digest()
        if key not in self._offsets:
            self._offsets[key] = self._size
            self._write(data)
            self._write(bytes(-self._size % ALIGNMENT))
        return self._offsets[key]

    def finish(self) -> tuple[mmap.mmap, Digest]:
        self._write(bytes(ALIGNMENT))
        self._file.flush()
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), Digest(self._size, self._hash.hexdigest())

    def _write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._hash.update(data)
        self._size += len(data)
