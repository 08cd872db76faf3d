"""The stages of a tensor-core kernel in shared memory, and the copies that fill them.

A stage has 128 bytes of every token of the tile, and then the slices of weights that meet them.
"""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from sparsec.formats.cuda import Fragments
from sparsec.formats.cuda.dense import SLICE_ROWS
from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.device import WARP, Array, blocks_of, call, split, wide
from sparsec.schedules.cuda.schedule import Weights
from sparsec.schedules.tir import Expr, Index

TOKEN_WORDS = 32  # in a stage
CHUNKS = 8  # of 16 bytes, in a token's part of a stage
_SWIZZLE_ROWS = 8


@dataclass(frozen=True)
class Ring:
    format: Fragments
    slices: int
    tokens: int
    warps: tuple[int, int]  # that share it: along the outputs, along the tokens
    depth: int

    @property
    def threads(self) -> int:
        return self.warps[0] * self.warps[1] * WARP

    @property
    def stage_words(self) -> int:
        """Each starts where the swizzle's pattern does."""
        pattern = min(self.tokens, _SWIZZLE_ROWS) * TOKEN_WORDS
        return blocks_of(self.tokens * TOKEN_WORDS + self.slices * self.format.stage_words, pattern) * pattern

    def weights_at(self, stage_at: Index, warp_row: Expr) -> Expr:
        """The first of a warp's slices."""
        own = self.slices // self.warps[0] * self.format.stage_words
        return tir.let(stage_at + self.tokens * TOKEN_WORDS + warp_row * own)


@dataclass(frozen=True)
class Rows:
    """A product's input, in rows of whole chunks."""

    array: Array
    tokens: Expr
    chunks: int


@dataclass
class Feed:
    """Starts the copies of one ring's stages. Places count chunks, of which any tensor has few enough for 32 bits.

    A block may have several rings, each with its own threads and its own part of the rows' length.
    """

    ring: Ring
    memory: Array
    weights: Weights
    activations: Rows
    outputs: int
    first_token: Expr
    band: Expr
    thread: Expr  # among the ring's
    part: Index
    parts: int

    def __post_init__(self) -> None:
        stored, self._row_stages = self.ring.format, blocks_of(self.activations.chunks, CHUNKS)
        self.turns: Any = blocks_of(self._row_stages, self.parts)  # of the ring that has most to do
        self._first: Any = 0
        if stored.gathers and "starts" not in self.weights.arrays:  # all bands are equally long
            self.turns = tir.let(
                tirx.truncdiv(self.weights.extent, blocks_of(self.outputs, self.ring.slices * SLICE_ROWS))
            )
            self._first = tir.let(self.band * self.turns)
        elif stored.gathers:
            self._first = tir.let(self.weights["starts"][self.band])
            self.turns = tir.let(self.weights["starts"][self.band + 1] - self._first)
        self.stages = self.turns
        if self.parts > 1:
            assert not stored.gathers
            self._first = tir.let(tirx.min(self.part * self.turns, self._row_stages))
            if self._row_stages % self.parts:
                self.stages = tir.let(tirx.min(self._row_stages - self._first, self.turns))
        self._prepare_tokens()
        if stored.masked:
            self._prepare_masked()

    def place_of(self, stage: Index) -> Expr:
        return tir.let(self._ring_start + self._offset_of(stage))

    def fetch(self, stage: Expr) -> None:
        """In order. It commits a group even past the last stage, so that a count of groups always means the same."""
        with tir.when(stage < self.stages):
            offset = self._offset_of(stage)
            self._fetch_tokens(stage, offset)
            (self._fetch_masked if self.ring.format.masked else self._fetch_weights)(stage, offset)
        call("sparsec_copy_commit")

    @property
    def _ring_start(self) -> Index:
        return self.part * (self.ring.depth * self.ring.stage_words)

    def _offset_of(self, stage: Index) -> Expr:
        return tir.let(tirx.truncmod(stage, self.ring.depth) * self.ring.stage_words)

    def _kept(self, value: Expr) -> Expr:
        return device.kept(value, self.thread & (WARP - 1))

    def _prepare_tokens(self) -> None:
        """Chunk c of token t goes to place c XOR (t mod 8), which spares ldmatrix all bank conflicts."""
        row, self._place = split(self.thread, CHUNKS)
        first = self.memory.shared_address(self._ring_start + row * TOKEN_WORDS)
        self._token_to = self._kept(first + (self._place ^ (row & 7)) * 16)
        self._weights_to = self._kept(self.memory.shared_address(self._ring_start + self._first_weight()))

    def _first_weight(self) -> Expr:
        """The word of a stage at which this thread's copies of weights begin."""
        if not self.ring.format.masked:
            return self.ring.tokens * TOKEN_WORDS + self.thread * 4
        warp_row, thread = split(self.thread, self.ring.warps[1] * WARP)
        return self.ring.weights_at(0, warp_row) + thread * 4

    def _fetch_tokens(self, stage: Expr, offset: Expr) -> None:
        """A tile that overhangs the tokens reads the last one again."""
        stored, rows, together = self.ring.format, self.activations, self.ring.threads // CHUNKS
        chunk, size = tir.let((self._first + stage) * CHUNKS + self._place), 16
        if stored.gathers:
            chunk = tir.let(self.weights["chunks"][chunk])
        if stored.gathers or rows.chunks % CHUNKS:
            present = tir.let(tirx.all(chunk >= 0, chunk < rows.chunks))
            chunk, size = tir.let(tirx.Select(present, chunk, 0)), tirx.Select(present, 16, 0)
        for done in range(0, self.ring.tokens, together):
            row = (self.thread >> 3) + done
            at = tirx.min(self.first_token + row, rows.tokens - 1) * rows.chunks + chunk
            to = self._token_to + (offset + done * TOKEN_WORDS) * 4
            with device.provided(row < self.ring.tokens, done + together > self.ring.tokens):
                source = rows.array.address(wide(at) * (stored.stage_inputs // CHUNKS))
                call("sparsec_copy", to ^ (done & 7) * 16, source, size)

    def _fetch_weights(self, stage: Expr, offset: Expr) -> None:
        chunks, slices = self.ring.format.stage_words // 4, self.ring.slices
        with device.shared_out(slices * chunks, self.thread, self.ring.threads) as item:
            if self.ring.format.gathers:
                at = (self._first + stage) * (slices * chunks) + item
            else:
                index, chunk = split(item, chunks)
                at = (self._row_start(index) + self._first + stage) * chunks + chunk
            self._copy(offset + (item - self.thread) * 4, at)

    def _prepare_masked(self) -> None:
        """The warps of a row of the tile fetch its slices."""
        self._own, self._sharers = self.ring.slices // self.ring.warps[0], self.ring.warps[1] * WARP
        warp_row, member = split(self.thread, self._sharers)
        self._member = self._kept(member)
        self._lists = [self._kept(self._row_start(warp_row * self._own + at) + self._first) for at in range(self._own)]
        last = [start + self.stages for start in self._lists]
        self._bounds = [  # of each slice's next stage
            device.holding([self.weights["starts"][tirx.min(start + i, end)] for i in range(2)])
            for start, end in zip(self._lists, last, strict=True)
        ]

    def _fetch_masked(self, stage: Expr, offset: Expr) -> None:
        """A stage's end is read a turn early, so that no copy waits for it."""
        for index, (start, bounds) in enumerate(zip(self._lists, self._bounds, strict=True)):
            first, end = tir.let(bounds[0] + self._member), tir.let(bounds[1])
            bounds[0], bounds[1] = end, self.weights["starts"][start + tirx.min(stage + 2, self.stages)]
            with device.rolled(first, end, self._sharers) as chunk:
                self._copy(offset + index * self.ring.format.stage_words + (chunk - first) * 4, chunk)

    def _row_start(self, index: Expr) -> Expr:
        """In stages. A tile that overhangs the matrix reads its last slice again, and stores nothing of it."""
        last = blocks_of(self.outputs, SLICE_ROWS) - 1
        return tirx.min(self.band * self.ring.slices + index, last) * self._row_stages

    def _copy(self, words_on: Expr, chunk: Expr) -> None:
        call("sparsec_copy", self._weights_to + words_on * 4, self.weights["values"].address(wide(chunk) * 4), 16)
