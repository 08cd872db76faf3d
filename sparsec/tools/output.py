"""Write files so that an error or Ctrl-C leaves nothing half-written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from sparsec.errors import OptionError
from sparsec.runtime.drafts import draft_beside

if TYPE_CHECKING:
    from sparsec.frontend.onnx.source import Source

OptionalPath = str | os.PathLike[str] | None


def check_outputs(source: "Source", *paths: OptionalPath) -> None:
    """Of a tool that reads this model, and writes the files that it was asked for."""
    from sparsec.tools.pruning.writing import data_files_of

    given = [path for path in paths if path is not None]
    if wrong := [path for path in given if not isinstance(path, str | os.PathLike)]:
        raise OptionError(f"an output must be a file's name; got {wrong[0]!r:.80}")
    if len({Path(path).resolve() for path in given}) < len(given):
        raise OptionError("two outputs have the same name")
    data_files = data_files_of(source) if given else ()
    for path in given:
        check_output(Path(path), source.original, *data_files)


def check_output(path: Path, *inputs: object) -> None:
    """Refuse, before any work is done, a path that cannot be written or that is one of the inputs."""
    try:
        if path.is_dir():
            raise OptionError(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise OptionError(f"cannot write {path}: there is no folder {path.parent}")
        if not os.access(path.parent, os.W_OK):
            raise OptionError(f"cannot write {path}: its folder is read-only")
        if not path.exists():
            return
        if not path.is_file():
            raise OptionError(f"cannot write {path}: it is not a regular file")
        for given in inputs:
            if isinstance(given, str | os.PathLike) and Path(given).exists() and path.samefile(given):
                raise OptionError(f"{path} is an input, and is never overwritten; choose another name")
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yield a path to write to. At the end it becomes `path`, and files written beside it move along."""
    check_output(path)
    try:
        with draft_beside(path) as folder:
            draft = folder / path.name
            yield draft
            for file in sorted(folder.iterdir(), key=lambda file: file == draft):
                file.replace(path.with_name(file.name))
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror or error}") from error


def write_text(path: Path, text: str) -> None:
    with drafting(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace", newline="")
