"""Read a model's inputs from .npz, .npy and ONNX .pb files. Nothing is ever unpickled."""

import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from sparsec.errors import InputError

MAX_ARRAY_BYTES = 1 << 34

Entry = tuple[str, np.ndarray]


def read_inputs(files: Iterable[str | os.PathLike[str]], names: Sequence[str]) -> dict[str, np.ndarray]:
    """Gather arrays for the inputs with these names.

    Each item is a file, `NAME=FILE`, or a folder of ONNX test data. An array goes to the input that it or its
    file is named after. Arrays with no name of their own fill the remaining inputs in order.
    """
    feeds: dict[str, np.ndarray] = {}
    unnamed: list[np.ndarray] = []
    for item in [os.fspath(file) for file in files]:
        given, path = _split(item, names)
        entries = _read_folder(path) if path.is_dir() else _read_file(path)
        if given and len(entries) != 1:
            raise InputError(f"{path} holds {len(entries)} arrays, so it cannot stand for the one input {given!r}")
        for name, array in entries:
            name = given or name or (path.stem if path.stem in names and len(entries) == 1 else "")
            if name in feeds:
                raise InputError(f"the input {name!r} is given twice; {path} has it again")
            if name:
                feeds[name] = array
            else:
                unnamed.append(array)
    remaining = [name for name in names if name not in feeds]
    if unnamed and len(unnamed) != len(remaining):
        raise InputError(
            f"{len(unnamed)} of the arrays have no name, and the inputs left to fill are {remaining}; "
            "write NAME=FILE, or save with numpy.savez(file, NAME=array)"
        )
    return feeds | dict(zip(remaining, unnamed, strict=False))


def _split(item: str, names: Sequence[str]) -> tuple[str, Path]:
    if os.path.exists(item):  # noqa: PTH110  Path.exists raises for a name that is too long
        return "", Path(item)
    for name in sorted(names, key=len, reverse=True):
        if item.startswith(f"{name}="):
            return name, Path(item.removeprefix(f"{name}="))
    name, equals, rest = item.partition("=")
    if equals and os.path.exists(rest):  # noqa: PTH110
        raise InputError(f"the model has no input {name!r}; its inputs are {list(names)}")
    raise InputError(f"{item}: no such file")


def _read_folder(folder: Path) -> list[Entry]:
    files = sorted(folder.glob("input_*.pb"), key=lambda file: (len(file.name), file.name))
    if not files:
        raise InputError(f"{folder} is a folder with no input_*.pb files; pass a .npz, .npy or .pb file")
    return [entry for file in files for entry in _read_file(file)]


def _read_file(path: Path) -> list[Entry]:
    try:
        with path.open("rb") as file:
            head = file.read(6)
            file.seek(0)
            if head == b"\x93NUMPY":
                return [("", _read_array(file, path.stat().st_size))]
            if head.startswith(b"PK"):
                return _read_archive(file)
            if not head:
                raise ValueError("the file is empty")
            if head.startswith(b"\x80"):
                raise ValueError("this is a pickle, which is never loaded; save the arrays with numpy.savez")
            if path.suffix.lower() != ".pb":
                raise ValueError("this is not a .npz, .npy or ONNX .pb file")
            return [_read_tensor(file.read())]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except (ValueError, MemoryError) as error:
        raise InputError(f"{path}: {error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, TokenError, SyntaxError, TypeError) as error:
        raise InputError(f"{path}: the file is truncated or damaged ({error})") from error


def _read_archive(file: IO[bytes]) -> list[Entry]:
    entries = []
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                raise ValueError(f"{member.filename!r} in it is not an array; save the inputs with numpy.savez")
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as stream:
                array = _read_array(stream, member.file_size)
            entries.append(("" if re.fullmatch(r"arr_\d+", name) else name, array))
    return entries


def _read_array(stream: IO[bytes], available: int) -> np.ndarray:
    """Checks the header first, since numpy allocates whatever that declares."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded; save plain arrays with numpy.savez")
    needed = math.prod(shape) * dtype.itemsize
    if needed > available or min(shape, default=0) < 0 or max(shape, default=0) > MAX_ARRAY_BYTES:
        raise ValueError(f"it is truncated or damaged: {available:,} bytes cannot hold {dtype}{list(shape)}")
    if needed > MAX_ARRAY_BYTES:
        raise ValueError(f"an array of {needed:,} bytes is over the limit of {MAX_ARRAY_BYTES:,}")
    stream.seek(0)
    array = npy.read_array(stream, allow_pickle=False)
    return array.astype(dtype.newbyteorder("="), copy=False)


def _read_tensor(data: bytes) -> Entry:
    try:
        import onnx  # a machine that only runs modules need not have it
        from google.protobuf.message import DecodeError
    except ImportError:
        raise ValueError("reading .pb files needs the onnx package; install it, or use .npz") from None
    try:
        tensor = onnx.TensorProto.FromString(data)
        if onnx.external_data_helper.uses_external_data(tensor) or min(tensor.dims, default=0) < 0:
            raise ValueError("it does not hold its own data")
        if math.prod(tensor.dims) > 8 * len(data):
            raise ValueError(f"it is too short for the shape {list(tensor.dims)}")
        return str(tensor.name), onnx.numpy_helper.to_array(tensor)
    except (DecodeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"this is not a whole ONNX tensor ({error})") from error
