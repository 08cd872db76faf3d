"""Keep one step's freed memory from adding to the next one's."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def releasing() -> Iterator[None]:
    """glibc keeps freed arrays of up to 32 MB, in holes that the next step's sizes do not fit."""
    yield
    ctypes.CDLL(None).malloc_trim(0)
