"""The bytes of a model and of its external data files, mapped rather than read."""

import mmap
import os
from pathlib import Path

from sparsec.errors import ModelError
from sparsec.frontend.onnx.reading.wire import IN_PLACE

# Each mapping holds a file descriptor, and PyTorch writes one file for each tensor of a large model.
_MAX_MAPPINGS = 128
_MIN_MAPPED_BYTES = 1 << 20


class Storage:
    def __init__(self, path: Path | None = None, data: bytes = b"") -> None:
        self._path = path
        self._mappings: list[mmap.mmap] = []
        self.model = memoryview(data) if path is None else self._open(path)
        self._files: dict[str, memoryview] = {}
        self.external_bytes = 0

    def slice(self, what: str, location: str, offset: int, length: int) -> memoryview:
        if location == IN_PLACE:
            data = self.model
        elif (data := self._files.get(location)) is None:  # type: ignore[assignment]
            data = self._files[location] = self._external(what, location)
            self.external_bytes += len(data)
        if offset + length > len(data):
            raise ModelError(
                f"the external data file {location!r} is too short: it has {len(data):,} bytes, and {what} ends at "
                f"byte {offset + length:,}; copy or download it again"
            )
        return data[offset : offset + length]

    def release(self) -> None:
        """Give the mapped pages back to the system. The arrays stay valid, and are read again when touched."""
        for mapping in self._mappings:
            mapping.madvise(mmap.MADV_DONTNEED)

    def _external(self, what: str, location: str) -> memoryview:
        if self._path is None:
            raise ModelError(
                f"{what} is stored in the external data file {location!r}, and a model in memory has no folder to "
                "find it in; pass the model's path instead"
            )
        folder = self._path.parent
        relative = Path(os.path.normpath(location.replace("\\", "/")))
        outside = ModelError(
            f"{what} is stored in {location!r}, outside the model's folder; external data must lie beside the model "
            "or below it"
        )
        if relative.is_absolute() or ".." in relative.parts or "\0" in location:
            raise outside
        try:
            real = (folder / relative).resolve()
            # Hugging Face's cache links both the model and its data into one folder of blobs.
            if not (real.is_relative_to(folder.resolve()) or real.parent == self._path.resolve().parent):
                raise outside
            if not real.is_file():
                raise ModelError(
                    f"the external data file {location!r}, which holds {what}, is missing from {folder}; "
                    "copy it along with the model"
                )
            data = self._open(real)
        except (OSError, RuntimeError) as error:  # a loop of links is a RuntimeError
            raise ModelError(f"cannot read the external data file {location!r}: {error}") from error
        if data[:23] == b"version https://git-lfs":
            raise ModelError(f"the external data file {location!r} is a Git LFS pointer; run `git lfs pull`")
        return data

    def _open(self, path: Path) -> memoryview:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size < _MIN_MAPPED_BYTES or len(self._mappings) >= _MAX_MAPPINGS:
                return memoryview(file.read())
            try:
                self._mappings.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            except OSError:  # some network file systems cannot map
                return memoryview(file.read())
        return memoryview(self._mappings[-1])
