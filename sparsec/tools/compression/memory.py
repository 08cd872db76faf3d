"""Keep one step's freed memory from adding to the next one's."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def releasing() -> Iterator[None]:
    yield
    release()


def release() -> None:
    """glibc keeps freed arrays of up to 32 MB, in holes that the next step's sizes do not fit."""
    ctypes.CDLL(None).malloc_trim(0)


def keep_few_kernels() -> None:
    """PyTorch's oneDNN keeps 1,024 kernels with their buffers, and nearly every batch has new shapes.

    It reads these settings at its first product.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "16")
