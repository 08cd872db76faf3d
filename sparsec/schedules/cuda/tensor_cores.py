"""Dense, 2:4, BSR and blocked ELL products on the tensor cores, accumulating in fp32.

The weights are operand A, which is the one that may be sparse, and the tokens are operand B. A block computes a tile
of outputs by tokens. Its main loop is a ring of stages in shared memory, filled by cp.async, each with 128 bytes of
every token and the weights that meet them. A format only decides which inputs make a stage.
"""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from sparsec.formats.cuda import Blocks, Fragments, TwoOfFour
from sparsec.formats.cuda.dense import SLICE_ROWS
from sparsec.formats.cuda.two_of_four import VALUE_WORDS
from sparsec.schedules import tir
from sparsec.schedules.cuda import device, gather, tf32
from sparsec.schedules.cuda.access import Sink, Source
from sparsec.schedules.cuda.device import WARP, Array, blocks_of, call, split, unrolled, wide
from sparsec.schedules.cuda.schedule import Schedule, Weights
from sparsec.schedules.tir import Expr, Index

TOKEN_WORDS = 32  # in a stage
STEP_WORDS = 4 * WARP  # of operand A, for one instruction
_CHUNKS = 8  # of 16 bytes, in a token's part of a stage
_SWIZZLE_WORDS = 256  # the pattern repeats after 1024 bytes


@dataclass(frozen=True)
class TensorCores(Schedule):
    family = "mma"
    label = "on tensor cores"
    format: Fragments
    rows: int
    tokens: int
    warps: tuple[int, int]  # along the outputs, along the tokens
    depth: int  # stages in the ring

    @property
    def tile(self) -> str:
        return f"{self.rows}x{self.tokens}"

    @property
    def threads(self) -> int:
        return self.warps[0] * self.warps[1] * WARP

    @property
    def slices(self) -> int:
        """Of 16 outputs, per warp."""
        return self.rows // SLICE_ROWS // self.warps[0]

    @property
    def octets(self) -> int:
        """Of 8 tokens, per warp."""
        return self.tokens // 8 // self.warps[1]

    @property
    def stage_words(self) -> int:
        words = self.tokens * TOKEN_WORDS + self.rows // SLICE_ROWS * self.format.stage_words
        return blocks_of(words, _SWIZZLE_WORDS) * _SWIZZLE_WORDS

    @property
    def shared_words(self) -> int:
        """The finished tile reuses the ring."""
        return max(self.depth * self.stage_words, (self.rows + 4) * (self.tokens + 8))

    def emit(self, source: Source, weights: Weights, sink: Sink) -> None:
        per_chunk = self.format.stage_inputs // _CHUNKS
        chunks = blocks_of(source.inputs, per_chunk)
        activations = gather.as_rows(source, self.format.dtype, chunks * per_chunk)
        with sink.launch(self.tokens, blocks_of(sink.outputs, self.rows), self.threads) as (panel, band, thread):
            memory = device.dynamic_shared(self.shared_words)
            corner = tir.let(panel * self.tokens), tir.let(band * self.rows)
            feed = Feed(
                self, memory, weights, activations, source.tokens, chunks, sink.outputs, corner[0], band, thread
            )
            sums = device.zeros(self.slices * self.octets * 4)
            with device.loop(0, self.depth - 1) as stage:
                feed.fetch(stage)
            self.multiply(memory, feed, sums, thread)
            device.barrier()
            self._finish(memory.viewed("float32"), sums, sink, corner, thread)

    def multiply(self, memory: Array, feed: "Feed", sums: Array, thread: Expr) -> None:
        """The main loop. The copies of the first `depth - 1` stages have been started."""
        with device.loop(0, feed.stages) as stage:
            call(f"sparsec_copy_wait<{self.depth - 2}>")
            device.barrier()
            feed.fetch(tir.let(stage + (self.depth - 1)))  # into the place that the last turn read
            self._multiply_stage(memory, self.place_of(stage), sums, thread)

    def place_of(self, stage: Index) -> Expr:
        """In the ring."""
        return tir.let(tirx.truncmod(stage, self.depth) * self.stage_words)

    def weight_words(self, stage_at: Index, warp_row: Expr, index: Expr) -> Expr:
        """Where the warp's slice of this number starts."""
        return tir.let(
            stage_at + self.tokens * TOKEN_WORDS + (warp_row * self.slices + index) * self.format.stage_words
        )

    def _multiply_stage(self, memory: Array, stage_at: Expr, sums: Array, thread: Expr) -> None:
        warp, lane = split(thread, WARP)
        warp_row, warp_column = split(warp, self.warps[1])
        matrix, row = split(lane, 8)
        first_token = tir.let(stage_at + (warp_column * self.octets * 8 + row) * TOKEN_WORDS)

        def multiply_half(half: Any) -> None:
            b = device.registers(self.octets * 4, "uint32")
            with unrolled(self.octets) as octet:
                at = first_token + octet * 8 * TOKEN_WORDS + ((half * 4 + matrix) ^ row) * 4
                call("sparsec_load_matrices", b.address(octet * 4), memory.address(at))
            if isinstance(self.format, TwoOfFour):
                self._sparse_step(memory, stage_at, warp_row, lane, half, b, sums)
                return
            parts = None if self.format.half else tf32.split(self.octets * 4, b.__getitem__)
            with unrolled(self.slices) as index:
                a = device.registers(8, "uint32")
                for step in range(2):
                    at = self.weight_words(stage_at, warp_row, index) + (half * 2 + step) * STEP_WORDS + lane * 4
                    load_fragment(memory, at, a, step * 4)
                self._dense_steps(a, b, parts, sums, index)

        if self.format.half:
            multiply_half(0)
            multiply_half(1)
        else:
            with device.rolled(2) as half:
                multiply_half(half)

    def _sparse_step(
        self, memory: Array, stage_at: Expr, warp_row: Expr, lane: Expr, half: int, b: Array, sums: Array
    ) -> None:
        with unrolled(self.slices) as index:
            start = self.weight_words(stage_at, warp_row, index)
            a = load_fragment(memory, start + half * STEP_WORDS + lane * 4)
            metadata = tir.let(memory[start + VALUE_WORDS + lane])
            with unrolled(self.octets) as octet:
                d = sums.address((index * self.octets + octet) * 4)
                call(f"sparsec_mma_sparse<{half}>", d, a.address(), b.address(octet * 4), metadata)

    def _dense_steps(self, a: Array, b: Array, parts: tf32.Parts | None, sums: Array, index: Expr) -> None:
        if parts is None:
            with unrolled(2) as step, unrolled(self.octets) as octet:
                d = sums.address((index * self.octets + octet) * 4)
                call("sparsec_mma_f16", d, a.address(step * 4), b.address(octet * 4 + step * 2))
        else:
            tf32.multiply(sums, index * self.octets * 4, tf32.split(8, a.__getitem__), parts, self.octets, 2)

    def _finish(self, tile: Array, sums: Array, sink: Sink, corner: tuple[Expr, Expr], thread: Expr) -> None:
        """Through shared memory, in the result's own order. The padding keeps the banks apart."""
        token_step, row_step = (self.rows + 4, 1) if sink.pixels is None else (1, self.tokens + 8)
        warp, lane = split(thread, WARP)
        (warp_row, warp_column), (group, member) = split(warp, self.warps[1]), split(lane, 4)
        with unrolled(self.slices) as index, unrolled(self.octets) as octet, unrolled(4) as i:
            row = (warp_row * self.slices + index) * SLICE_ROWS + group + (i >> 1) * 8
            token = (warp_column * self.octets + octet) * 8 + member * 2 + (i & 1)
            tile[token * token_step + row * row_step] = sums[(index * self.octets + octet) * 4 + i]
        device.barrier()

        def read(token: Expr, row: Expr) -> list[Expr]:
            return tile.load(token * token_step + row * row_step, sink.width)

        sink.drain(thread, self.threads, corner, (self.tokens, self.rows), read, sink.width)


def load_fragment(memory: Array, at: Expr, into: Array | None = None, place: Any = 0) -> Array:
    fragment = into or device.registers(4, "uint32")
    for i, word in enumerate(memory.load(at, 4)):
        fragment[place + i] = word
    return fragment


@dataclass
class Feed:
    """Starts the copies of one block's stages. Places count chunks, of which any tensor has few enough for 32 bits."""

    schedule: TensorCores
    memory: Array
    weights: Weights
    activations: Array
    tokens: Expr
    chunks: int  # in a token's whole row
    outputs: int
    first_token: Expr
    band: Expr
    thread: Expr

    def __post_init__(self) -> None:
        stored = self.schedule.format
        self.first: Any = 0
        self.stages: Any = blocks_of(self.chunks, _CHUNKS)
        if isinstance(stored, Blocks) and stored.uniform:
            self.stages = tir.let(tirx.truncdiv(self.weights.extent, blocks_of(self.outputs, stored.rows)))
            self.first = tir.let(self.band * self.stages)
        elif isinstance(stored, Blocks):
            self.first = tir.let(self.weights["starts"][self.band])
            self.stages = tir.let(self.weights["starts"][self.band + 1] - self.first)

    def fetch(self, stage: Expr) -> None:
        """Commits a group even past the last stage, so that the count of pending groups always means the same."""
        with tir.when(stage < self.stages):
            stage_at = self.schedule.place_of(stage)
            self._fetch_tokens(stage, stage_at)
            self._fetch_weights(stage, stage_at + self.schedule.tokens * TOKEN_WORDS)
        call("sparsec_copy_commit")

    def _fetch_tokens(self, stage: Expr, stage_at: Expr) -> None:
        """Chunk c of token t goes to place c XOR (t mod 8), which spares ldmatrix all bank conflicts."""
        stored, place = self.schedule.format, tir.let(self.thread & (_CHUNKS - 1))
        if isinstance(stored, Blocks):
            chunk = tir.let(self.weights["chunks"][(self.first + stage) * _CHUNKS + place])
        else:
            chunk = tir.let(stage * _CHUNKS + place)
        with device.shared_out(self.schedule.tokens * _CHUNKS, self.thread, self.schedule.threads) as item:
            row = tir.let(item >> 3)
            token = self.first_token + row
            present = tir.let(tirx.all(token < self.tokens, chunk >= 0, chunk < self.chunks))
            at = wide(tirx.Select(present, token * self.chunks + chunk, 0)) * (stored.stage_inputs // _CHUNKS)
            to = self.memory.address(stage_at + row * TOKEN_WORDS + (place ^ (row & 7)) * 4)
            call("sparsec_copy", to, self.activations.address(at), tirx.Select(present, 16, 0))

    def _fetch_weights(self, stage: Expr, to: Expr) -> None:
        words, slices = self.schedule.format.stage_words, self.schedule.rows // SLICE_ROWS
        with device.shared_out(slices * words // 4, self.thread, self.schedule.threads) as item:
            if isinstance(self.schedule.format, Blocks):
                at = (self.first + stage) * (slices * words // 4) + item
            else:
                index, part = split(item, words // 4)
                # A tile that overhangs the matrix reads its last slice again, and stores nothing of it.
                stored = tirx.min(self.band * slices + index, blocks_of(self.outputs, SLICE_ROWS) - 1)
                at = (stored * self.stages + stage) * (words // 4) + part
            call("sparsec_copy", self.memory.address(to + item * 4), self.weights["values"].address(wide(at) * 4), 16)
