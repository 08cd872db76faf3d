"""The few-token formats that keep the levels of a weight whose groups of inputs each have a scale."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from sparsec.formats.few_tokens.base import UNIT, Named, RowFormat
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern
from sparsec.sparsity.quantised import QuantisedMatrix

if TYPE_CHECKING:
    from sparsec.schedules.cpu.encodings.grouped import GroupedLevels

STREAMS = 4  # distant places that a kernel reads side by side, which draws half as much again from memory
SHORTEST_SPAN, LONGEST_SPAN = 16, 128


@dataclass(frozen=True, kw_only=True)
class Grouped(RowFormat):
    """A tile is a slab of rows from each stream. `scales` and `zeros` are [tile][span][row]."""

    coding: "GroupedLevels"
    slab: int  # rows
    tallest: int = 256

    @property
    def name(self) -> str:
        return f"{self.family}-{self.coding.name}"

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
        return self.level_bytes(pattern) + self.cells(pattern) * (
            coding.scales.value_bytes + (coding.zero_point is None)
        )

    def pack_bands(self, matrix: Matrix, cuts: np.ndarray) -> Named:
        assert isinstance(matrix, QuantisedMatrix)
        coding, rows = self.coding, int(cuts[-1])
        own = coding.by_span(-matrix.group_extremes[0], rows) if coding.zero_point is None else [[coding.zero_point]]
        zeros = np.array(own, np.uint8)
        return {
            "scales": coding.scales.stored(self._by_tile(coding.by_span(matrix.scales, rows))),
            "zeros": self._by_tile(zeros) if coding.zero_point is None else zeros.ravel(),
            **self.pack_levels(coding.levels(matrix, rows), zeros),
        }

    def unpack_bands(self, arrays: Named, padded: np.ndarray) -> None:
        coding, (rows, inputs) = self.coding, padded.shape

        def by_row(array: np.ndarray) -> np.ndarray:
            return array.reshape(rows // self.tile, -1, self.tile).swapaxes(1, 2).reshape(rows, -1, 1)

        scales = by_row(arrays["scales"].view(coding.scales.type).astype(np.float32))
        zeros = by_row(arrays["zeros"]) if coding.zero_point is None else np.full(scales.shape, coding.zero_point)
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

    family = "dense"
    array_names = ("cuts", "sizes", "zeros", "scales", "levels")

    def values(self, pattern: Pattern) -> float:
        return self.cells(pattern) * self.coding.span

    def level_bytes(self, pattern: Pattern) -> int:
        return self.cells(pattern) * self.coding.span * self.coding.level_bits // 8

    def pack_levels(self, levels: np.ndarray, zeros: np.ndarray) -> Named:
        stored = levels.astype(np.uint8) + zeros[:, :, None]  # both wrap around
        words = stored.view(np.uint32).reshape(len(levels), -1)
        if self.coding.level_bits == 4:
            words = words[:, 0::2] | words[:, 1::2] << 4
        streams = words.reshape(-1, STREAMS, self.slab, words.shape[1]).transpose(1, 0, 3, 2)
        return {"sizes": np.array([streams.shape[1], self.coding.run]), "levels": streams.ravel().view(np.int32)}

    def unpack_levels(self, arrays: Named, zeros: np.ndarray) -> np.ndarray:
        streams = arrays["levels"].reshape(STREAMS, arrays["sizes"][0], -1, self.slab)
        stored = streams.transpose(1, 0, 3, 2).ravel().view(np.uint8).reshape(-1, 4)
        if self.coding.level_bits == 4:
            stored = np.hstack([stored & 15, stored >> 4])
        return stored.reshape(len(zeros), -1, self.coding.span) - zeros
