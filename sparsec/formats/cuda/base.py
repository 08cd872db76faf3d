"""What every GPU format can do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from sparsec.sparsity.matrix import Matrix

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Load:
    """What a packed weight asks of the GPU, found without packing it."""

    bytes: int
    slots: int  # multiplications per token, padding included
    longest: int  # slots of the longest piece of a row that one group of threads works through


@dataclass(frozen=True, kw_only=True)
class GpuFormat(ABC):
    half: bool = False  # values are stored as fp16

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float16 if self.half else np.float32)

    def refusal(self, weight: Matrix) -> str | None:
        """Why this format cannot hold the weight."""
        return None

    @abstractmethod
    def load(self, weight: Matrix) -> Load: ...

    @abstractmethod
    def pack(self, weight: Matrix) -> Arrays:
        """The arrays that the kernels read, in the order in which they take them. None is empty."""

    def extent(self, arrays: Arrays) -> int:
        """The one size that depends on the pattern. Kernels take it as an argument, so equal shapes share code."""
        return 0


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def padded(values: np.ndarray, rows: int, columns: int, dtype: np.dtype) -> np.ndarray:
    """A row-major copy, filled up with zeros to multiples of `rows` and `columns`."""
    result = np.zeros((round_up(max(values.shape[0], 1), rows), round_up(max(values.shape[1], 1), columns)), dtype)
    result[: values.shape[0], : values.shape[1]] = values
    return result
