"""Every weight, in words of neighbouring inputs."""

import math
from dataclasses import dataclass

import numpy as np

from sparsec.formats.dense import Dense
from sparsec.formats.format import Arrays
from sparsec.formats.stream import Stream
from sparsec.formats.words import Word, holdable
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern


@dataclass(frozen=True, kw_only=True)
class DenseWords(Dense):
    """What the words cannot hold, as sparse blocks, and then the words."""

    word: Word

    @property
    def rest(self) -> Stream:
        return Stream(word=self.word, tile=self.tile, blocks=True)

    def bytes(self, pattern: Pattern) -> int:
        return pattern.rows * math.ceil(pattern.columns / self.word.inputs) * self.word.bytes

    def split(self, matrix: Matrix) -> tuple[np.ndarray, Matrix]:
        """What the words hold, padded to whole words, and the rest."""
        (rows, columns), size = matrix.shape, self.word.inputs
        levels = np.zeros((rows, columns + -columns % size), np.int16)
        levels[:, :columns] = matrix.dense()
        held = holdable(levels.reshape(rows, -1, size), self.word).reshape(rows, -1)
        return held, Matrix((levels - held)[:, :columns])

    def pack(self, matrix: Matrix) -> Arrays:
        held, rest = self.split(matrix)
        words = held.astype(self.word.dtype, order="C").view(f"u{self.word.bytes}")
        packed = np.empty(words.size, words.dtype)
        for stored, part in self._of_words._pairs(packed, words):
            stored[...] = part
        return *self.rest.pack(rest), packed.view(self.word.dtype)

    def unpack(self, arrays: Arrays, shape: tuple[int, int]) -> np.ndarray:
        words = np.empty((shape[0], math.ceil(shape[1] / self.word.inputs)), f"u{self.word.bytes}")
        for stored, part in self._of_words._pairs(arrays[1].view(words.dtype), words):
            part[...] = stored
        return self.rest.unpack(arrays[:1], shape) + words.view(self.word.dtype)[:, : shape[1]]

    @property
    def _of_words(self) -> Dense:
        return Dense(self.height, self.tile // self.word.inputs)
