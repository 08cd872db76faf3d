"""Weights of 4 or 8 bits with a scale and a zero-point for each group of inputs, as MatMulNBits has them.

Kernels round each span of a token's inputs to signed bytes, and multiply integers. One byte for each input is what
MatMulNBits' accuracy_level 4 allows. Three bytes, as digits of falling weight, are as exact as fp32.
"""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from sparsec.formats.few_tokens.base import UNIT, Named, RowFormat
from sparsec.formats.narrow import VALUE_BYTES, narrowed, widened
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern
from sparsec.sparsity.quantised import QuantisedMatrix

STREAMS = 4  # distant places that a kernel reads side by side, which draws half as much again from memory
SHORTEST_SPAN, LONGEST_SPAN = 16, 128


@dataclass(frozen=True)
class Coding:
    """What the stored numbers mean: a weight is (stored - zero) * scale."""

    inputs: int
    bits: int
    group: int  # inputs that share a scale. It is padded to whole spans
    span: int
    zero: int | None  # None if each group has its own
    scales: str  # the narrowest type that holds them exactly
    digits: int  # bytes of each input

    @staticmethod
    def of(matrix: QuantisedMatrix, digits: int) -> "Coding":
        low, high = matrix.group_extremes
        bits = 4 if (high - low).max() < 16 else 8
        middle = 1 << bits - 1
        span = min(max(1 << (matrix.group - 1).bit_length(), SHORTEST_SPAN), LONGEST_SPAN)
        with np.errstate(over="ignore"):
            exact = (
                kind
                for kind in ("bfloat16", "float16", "float32")
                if np.array_equal(widened(narrowed(matrix.scales, kind)), matrix.scales, equal_nan=True)
            )
            scales = next(exact)
        zero = middle if low.min() >= -middle and high.max() < middle else None
        return Coding(matrix.shape[1], bits, matrix.group, span, zero, scales, digits)

    @property
    def spans_of_group(self) -> int:
        return -(-self.group // self.span)

    @property
    def spans(self) -> int:
        return -(-self.inputs // self.group) * self.spans_of_group

    @property
    def run(self) -> int:
        """Words of a dense row whose nibbles' products with digits add up within 16 bits."""
        return min(self.span, 32) * self.bits // 32

    def levels(self, matrix: QuantisedMatrix, rows: int) -> np.ndarray:
        """Less their zero-points, as [row][span][input], padded with zeros."""
        groups = matrix.scales.shape[1]
        levels = np.pad(matrix.levels, ((0, rows - matrix.shape[0]), (0, groups * self.group - matrix.shape[1])))
        padding = self.spans_of_group * self.span - self.group
        return np.pad(levels.reshape(rows, groups, -1), ((0, 0), (0, 0), (0, padding))).reshape(rows, -1, self.span)

    def by_span(self, by_group: np.ndarray, rows: int) -> np.ndarray:
        return np.pad(by_group, ((0, rows - len(by_group)), (0, 0))).repeat(self.spans_of_group, axis=1)


@dataclass(frozen=True, kw_only=True)
class Grouped(RowFormat):
    """A tile is a slab of rows from each stream. `scales` and `zeros` are [tile][span][row]."""

    coding: Coding
    slab: int  # rows
    tallest: int = 256

    @property
    def tile(self) -> int:
        return STREAMS * self.slab

    @property
    def unit(self) -> int:
        return max(UNIT, self.tile)

    def prepared_inputs(self, inputs: int) -> int:
        return self.coding.spans * self.coding.span + 64

    def cells(self, pattern: Pattern) -> int:
        """Spans of all rows, the padding included."""
        return -(-pattern.rows // self.unit) * self.unit * self.coding.spans

    def bytes(self, pattern: Pattern) -> int:
        coding = self.coding
        return self.level_bytes(pattern) + self.cells(pattern) * (VALUE_BYTES[coding.scales] + (coding.zero is None))

    def pack_bands(self, matrix: Matrix, cuts: np.ndarray) -> Named:
        assert isinstance(matrix, QuantisedMatrix)
        coding, rows = self.coding, int(cuts[-1])
        own = coding.by_span(-matrix.group_extremes[0], rows) if coding.zero is None else [[coding.zero]]
        zeros = np.array(own, np.uint8)
        return {
            "scales": narrowed(self._by_tile(coding.by_span(matrix.scales, rows)), coding.scales),
            "zeros": self._by_tile(zeros) if coding.zero is None else zeros.ravel(),
            **self.pack_levels(coding.levels(matrix, rows), zeros),
        }

    def unpack_bands(self, arrays: Named, padded: np.ndarray) -> None:
        coding, (rows, inputs) = self.coding, padded.shape

        def by_row(array: np.ndarray) -> np.ndarray:
            return array.reshape(rows // self.tile, -1, self.tile).swapaxes(1, 2).reshape(rows, -1, 1)

        scales = by_row(widened(arrays["scales"]))
        zeros = by_row(arrays["zeros"]) if coding.zero is None else np.full(scales.shape, coding.zero)
        weights = self.unpack_levels(arrays, zeros.astype(np.int16)) * scales
        groups = weights.reshape(rows, -1, coding.spans_of_group * coding.span)
        padded[:] = groups[:, :, : coding.group].reshape(rows, -1)[:, :inputs]

    @abstractmethod
    def level_bytes(self, pattern: Pattern) -> int: ...

    @abstractmethod
    def pack_levels(self, levels: np.ndarray, zeros: np.ndarray) -> Named:
        """From [row][span][input], and zero-points that broadcast to [row][span]."""

    @abstractmethod
    def unpack_levels(self, arrays: Named, zeros: np.ndarray) -> np.ndarray: ...

    def _by_tile(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, self.tile, array.shape[1]).swapaxes(1, 2).ravel()


@dataclass(frozen=True, kw_only=True)
class GroupedDense(Grouped):
    """`levels` is [stream][tile][span][word][row], and a slab is a vector of words. `sizes` has the tiles and the run.

    A word's low nibbles are four inputs, and its high ones the next four. With 8 bits, a word is just four inputs.
    """

    array_names = ("cuts", "sizes", "zeros", "scales", "levels")

    @property
    def name(self) -> str:
        return f"dense-int{self.coding.bits}"

    def refusal(self, pattern: Pattern) -> None:
        return None

    def values(self, pattern: Pattern) -> float:
        return self.cells(pattern) * self.coding.span

    def level_bytes(self, pattern: Pattern) -> int:
        return self.cells(pattern) * self.coding.span * self.coding.bits // 8

    def pack_levels(self, levels: np.ndarray, zeros: np.ndarray) -> Named:
        stored = levels.astype(np.uint8) + zeros[:, :, None]  # both wrap around
        words = stored.view(np.uint32).reshape(len(levels), -1)
        if self.coding.bits == 4:
            words = words[:, 0::2] | words[:, 1::2] << 4
        streams = words.reshape(-1, STREAMS, self.slab, words.shape[1]).transpose(1, 0, 3, 2)
        return {"sizes": np.array([streams.shape[1], self.coding.run]), "levels": streams.ravel().view(np.int32)}

    def unpack_levels(self, arrays: Named, zeros: np.ndarray) -> np.ndarray:
        streams = arrays["levels"].reshape(STREAMS, arrays["sizes"][0], -1, self.slab)
        stored = streams.transpose(1, 0, 3, 2).ravel().view(np.uint8).reshape(-1, 4)
        if self.coding.bits == 4:
            stored = np.hstack([stored & 15, stored >> 4])
        return stored.reshape(len(zeros), -1, self.coding.span) - zeros
