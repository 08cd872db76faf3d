"""The methods for formats that hold words of several inputs, which only a number type that has such words can use."""

import math
from dataclasses import replace
from typing import Any

from sparsec.costs.panels import Walk
from sparsec.formats.dense_runs import USUAL_RUN, DenseRuns
from sparsec.formats.dense_words import DenseWords
from sparsec.formats.stream import Stream
from sparsec.formats.words import WORD, Word
from sparsec.methods.cpu.panels import PanelProduct
from sparsec.schedules.cpu.encodings.encoding import Encoding
from sparsec.schedules.cpu.panels import PANEL
from sparsec.schedules.cpu.products import dense, dense_runs, stream
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

_DENSE_ROWS = 4
_RUNS = (1, 2, 4)
_SAMPLED_ROWS = 16
_USUAL_LEVEL = 30.0  # of a weight that is not known yet
_USABLE_ROOM = {True: 120.0, False: 100.0}  # of a run's 128, by whether its words are gathered


class DenseWordPanels(PanelProduct):
    multiply = staticmethod(dense.multiply_words)

    def formats_in(self, encoding: Encoding, pattern: Pattern) -> list[DenseWords]:
        if encoding.word.inputs == 1 or encoding.word.run:
            return []
        return [DenseWords(height=_DENSE_ROWS, tile=self.tile_for(encoding, pattern), word=encoding.word)]

    def walk(self, format: DenseWords, pattern: Pattern, vectors: int) -> Walk:
        return _dense_walk(format, pattern)

    def walk_of(self, format: Any, weight: Matrix, pattern: Pattern, vectors: int) -> Walk:
        walk = _dense_walk(format, pattern)
        if not format.word.splits or not weight.nonzeros:
            return walk
        return walk + _rest_walk(format.rest, format.split(weight.sample(_SAMPLED_ROWS))[1], pattern)


class DenseRunPanels(PanelProduct):
    multiply = staticmethod(dense_runs.multiply)

    def formats_in(self, encoding: Encoding, pattern: Pattern) -> list[DenseRuns]:
        if encoding.word.inputs < WORD or not encoding.word.run:
            return []
        return [DenseRuns(height=_DENSE_ROWS, tile=self.tile_for(encoding, pattern), word=encoding.word)]

    def walk(self, format: DenseRuns, pattern: Pattern, vectors: int) -> Walk:
        walk = _dense_walk(format, pattern)
        return replace(walk, carries=walk.multiplies / USUAL_RUN)

    def walk_of(self, format: Any, weight: Matrix, pattern: Pattern, vectors: int) -> Walk:
        walk, runs = _dense_walk(format, pattern), format.split(weight.sample(_SAMPLED_ROWS))
        carries = walk.multiplies * float((1 / runs.lengths).mean())
        return replace(walk, carries=carries) + _rest_walk(format.rest, runs.rest, pattern)


class StreamPanels(PanelProduct):
    multiply = staticmethod(stream.multiply)

    def formats_in(self, encoding: Encoding, pattern: Pattern) -> list[Stream]:
        """A gathered word reads less for each multiplication, so L2 keeps up, and longer rows have less padding."""
        word = encoding.word
        if word.inputs == 1:
            return []
        common = Stream(word=word, tile=self.tile_for(encoding, pattern, 2), every_row=encoding.overwrites)
        if word.run and word.inputs < WORD:
            return [replace(common, word=longer) for longer in _runs(word) if longer.run > 1]
        height = max(encoding.chains * encoding.tokens(self.cpu) // PANEL, 1)
        blocks = replace(common, blocks=True, tile=self.tile_for(encoding, pattern), height=height)
        gathered = [replace(common, word=own) for own in _runs(word) if own.run < 2]
        return [*(replace(blocks, word=longer) for longer in _runs(word)), *gathered]

    def walk(self, format: Stream, pattern: Pattern, vectors: int) -> Walk:
        return self._walk(format, pattern, format.words(pattern))

    def walk_of(self, format: Any, weight: Matrix, pattern: Pattern, vectors: int) -> Walk:
        """Large weights leave places in their runs empty."""
        if format.word.run < 2:
            return self.walk(format, pattern, vectors)
        levels = weight.sample(_SAMPLED_ROWS).csr.data
        lanes, each = format.word.inputs // 2, max(pattern.nonzeros / format.segments(pattern), 1)
        load = pattern.nonzeros * (abs(levels).mean() if len(levels) else _USUAL_LEVEL) / (2 * lanes)
        runs = load * (1 + 0.9 * lanes / math.sqrt(each)) / _USABLE_ROOM[format.gathered] + format.segments(pattern) / 2
        return self._walk(format, pattern, max(format.words(pattern), runs * format.word.run))

    def _walk(self, format: Stream, pattern: Pattern, words: float) -> Walk:
        passes, carries = format.segments(pattern), words / format.word.run if format.word.run else 0
        walk = Walk(words, words, words * format.offsets, passes, passes / format.height, format.height, 1, format.tile)
        return replace(walk, picks=format.offsets, carries=carries * WORD / format.word.inputs)


def _dense_walk(format: DenseWords | DenseRuns, pattern: Pattern) -> Walk:
    words = pattern.rows * math.ceil(pattern.columns / format.word.inputs)
    passes, height = pattern.rows * math.ceil(pattern.columns / format.tile), min(format.height, pattern.rows) or 1
    return Walk(words, words / height, 0, passes, passes / height, height, height, format.tile)


def _rest_walk(format: Stream, sample: Matrix, pattern: Pattern) -> Walk:
    """Through the blocks that a dense format's words cannot hold, of which some rows are given."""
    words, segments = len(format.cut(sample).rows) * pattern.rows / sample.shape[0], format.segments(pattern)
    passes, carries = -segments * math.expm1(-words / segments), words / format.word.run if format.word.run else 0
    return Walk(words, words, words, passes, passes, 1, 1, format.tile, carries=carries)


def _runs(word: Word) -> list[Word]:
    """Where products are added in 16 bits, longer runs are widened less often, but need smaller weights."""
    return [replace(word, run=run) for run in _RUNS] if word.run else [word]
