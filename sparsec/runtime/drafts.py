"""Hidden folders in which files are written before they take their names."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_DRAFT = re.compile(r"\..*\.partial-[0-9a-f]{12}", re.DOTALL)


@contextmanager
def draft_beside(target: Path) -> Iterator[Path]:
    """A writer locks its draft, so any that is not locked was left by one that was killed, and is removed."""
    with suppress(OSError):
        for stale in target.parent.iterdir():
            if _DRAFT.fullmatch(stale.name):
                with suppress(OSError), _locked(stale, fcntl.LOCK_NB) as ours:
                    if ours:
                        shutil.rmtree(stale)
    with ExitStack() as held:
        draft = None
        while draft is None or not draft.exists():  # another writer may remove it before it is locked
            draft = target.with_name(f".{target.name[:50]}.partial-{os.urandom(6).hex()}")
            draft.mkdir()
            with suppress(FileNotFoundError):
                held.enter_context(_locked(draft))
        held.callback(shutil.rmtree, draft, ignore_errors=True)
        yield draft


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[bool]:
    """False if another process has it, or the file system has no locks."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
            ours = True
        except OSError:
            ours = False
        yield ours
    finally:
        os.close(descriptor)
