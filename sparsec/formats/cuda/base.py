"""What every GPU format can do."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from sparsec.formats.cuda.values import Codes
from sparsec.formats.format import Named
from sparsec.sparsity.matrix import Matrix

Arrays = dict[str, np.ndarray]

CHUNK_BYTES = 16  # the widest load of one thread


@dataclass(frozen=True)
class Load:
    """What a packed weight asks of the GPU, found without packing it."""

    bytes: int
    slots: int  # multiplications per token, padding included
    longest: int  # slots of the longest piece of a row that one group of threads works through


@dataclass(frozen=True, kw_only=True)
class GpuFormat(Named):
    priced_as: ClassVar[str] = "dense"  # formats whose kernels cost alike share their prices
    expanding: ClassVar[float] = 0  # the work of putting one weight in its place, where that of a bitmask is 1

    half: bool = False  # the kernel multiplies fp16 numbers
    codes: Codes | None = field(default=None, repr=False)  # if it does not read them as such

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float16 if self.half else np.float32)

    @property
    def value_bits(self) -> int:
        return self.codes.bits if self.codes else 8 * self.dtype.itemsize

    @property
    def numbers(self) -> str:
        """Such as "f16", or "f32_int8" if the weights are narrower."""
        return ("f16" if self.half else "f32") + (f"_{self.codes.name}" if self.codes else "")

    def encoded(self, values: np.ndarray) -> np.ndarray:
        return self.codes.of(values) if self.codes else values.astype(self.dtype, copy=False)

    def stride(self, inputs: int) -> int:
        """The values of a dense row, which is a whole number of chunks."""
        return round_up(max(inputs, 1), 8 * CHUNK_BYTES // self.value_bits)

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


def round_up(value: Any, multiple: int) -> Any:
    return -(-value // multiple) * multiple


def padded(values: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """A row-major copy, filled up with zeros to multiples of `rows` and `columns`."""
    shape = round_up(max(values.shape[0], 1), rows), round_up(max(values.shape[1], 1), columns)
    result = np.zeros(shape, values.dtype)
    result[: values.shape[0], : values.shape[1]] = values
    return result
