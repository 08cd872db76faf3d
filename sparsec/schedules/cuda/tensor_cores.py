"""Products on the tensor cores, accumulating in fp32.

The weights are operand A, which is the one that may be sparse, and the tokens are operand B. A block computes a tile
of outputs by tokens. Its main loop is a ring of stages in shared memory, filled by cp.async. A format only decides
which inputs make a stage, and how its registers are read.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add

from sparsec.formats.cuda import Fragments
from sparsec.formats.cuda.dense import SLICE_ROWS
from sparsec.schedules import tir
from sparsec.schedules.cuda import device, gather, tf32
from sparsec.schedules.cuda.access import Sink, Source
from sparsec.schedules.cuda.device import WARP, Array, blocks_of, call, split, unrolled
from sparsec.schedules.cuda.ring import CHUNKS, TOKEN_WORDS, Feed, Ring, Rows
from sparsec.schedules.cuda.schedule import Block, Schedule, Weights
from sparsec.schedules.cuda.slices import Slices, slices_of
from sparsec.schedules.tir import Expr, Index


@dataclass(frozen=True)
class TensorCores(Schedule):
    family = "mma"
    label = "on tensor cores"
    format: Fragments
    rows: int
    tokens: int
    warps: tuple[int, int]  # of a ring: along the outputs, along the tokens
    depth: int  # stages in a ring

    @property
    def block(self) -> Block:
        return Block(
            self.rows, self.tokens, self.threads // WARP, self.format.stage_inputs * (self.depth - 1) * self.rings
        )

    @property
    def ring(self) -> Ring:
        return Ring(self.format, self.rows // SLICE_ROWS, self.tokens, self.warps, self.depth)

    @property
    def rings(self) -> int:
        """In a block."""
        return 1

    @property
    def threads(self) -> int:
        return self.ring.threads * self.rings

    @property
    def slices(self) -> int:
        """Of 16 outputs, per warp."""
        return self.rows // SLICE_ROWS // self.warps[0]

    @property
    def octets(self) -> int:
        """Of 8 tokens, per warp."""
        return blocks_of(self.tokens, 8) // self.warps[1]

    @property
    def shared_words(self) -> int:
        """The finished tile reuses the ring."""
        return self.rings * max(self.depth * self.ring.stage_words, self._tile_words)

    @property
    def _tile_words(self) -> int:
        return (self.rows + 4) * (self._tile_tokens + 8)

    @property
    def _tile_tokens(self) -> int:
        return self.octets * self.warps[1] * 8

    def emit(self, source: Source, weights: Weights, sink: Sink) -> None:
        per_chunk = self.format.stage_inputs // CHUNKS
        chunks = blocks_of(source.inputs, per_chunk)
        rows = Rows(gather.as_rows(source, self.format.dtype, chunks * per_chunk), source.tokens, chunks)
        with sink.launch(self.tokens, blocks_of(sink.outputs, self.rows), self.threads) as (panel, band, thread):
            memory = device.dynamic_shared(self.shared_words)
            corner = tir.let(panel * self.tokens), tir.let(band * self.rows)
            part, member = split(thread, self.ring.threads) if self.rings > 1 else (0, thread)
            feed = Feed(self.ring, memory, weights, rows, sink.outputs, corner[0], band, member, part, self.rings)
            sums = device.zeros(self.slices * self.octets * 4)
            with device.loop(0, self.depth - 1) as stage:
                feed.fetch(stage)
            self.multiply(memory, feed, sums, member)
            device.barrier()
            read = self._share(memory.viewed("float32"), sums, sink, part, member)
            sink.drain(thread, self.threads, corner, (self.tokens, self.rows), read, sink.width)

    def multiply(self, memory: Array, feed: Feed, sums: Array, thread: Expr) -> None:
        """The main loop. The copies of the first `depth - 1` stages have been started."""
        with device.loop(0, feed.turns) as stage:
            call(f"sparsec_copy_wait<{self.depth - 2}>")
            (device.barrier if self.ring.threads > WARP else device.warp_barrier)()
            feed.fetch(tir.let(stage + (self.depth - 1)))  # into the place that the last turn read
            with device.provided(stage < feed.stages, feed.stages is not feed.turns):
                self._multiply_stage(memory, feed.place_of(stage), sums, thread)

    def read_tokens(self, memory: Array, first_token: Expr, half: Index, lane: Expr) -> Array:
        """Operand B for half a stage: four registers for each octet."""
        b, (matrix, row) = device.registers(self.octets * 4, "uint32"), split(lane, 8)
        with unrolled(self.octets) as octet:
            at = first_token + (octet * 8 + row) * TOKEN_WORDS + ((half * 4 + matrix) ^ row) * 4
            call("sparsec_load_matrices", b.address(octet * 4), memory.address(at))
        return b

    def multiply_half(self, slices: Slices, half: Index, b: Array, sums: Array) -> None:
        stored = self.format
        parts = None if stored.half else tf32.split(self.octets * 4, b.__getitem__)
        with unrolled(self.slices) as index:
            a, first = device.holding(slices.read(index, half)), index * self.octets * 4
            if parts:
                short = stored.codes is not None and not stored.groups
                tf32.multiply(sums, first, tf32.split(8, a.__getitem__), parts, self.octets, 2, short)
            elif stored.metadata_words:
                metadata = slices.metadata(index)
                with unrolled(self.octets) as octet:
                    d = sums.address(first + octet * 4)
                    call(f"sparsec_mma_sparse<{half}>", d, a.address(), b.address(octet * 4), metadata)
            else:
                with unrolled(2) as step, unrolled(self.octets) as octet:
                    d = sums.address(first + octet * 4)
                    call("sparsec_mma_f16", d, a.address(step * 4), b.address(octet * 4 + step * 2))

    def _multiply_stage(self, memory: Array, stage_at: Expr, sums: Array, thread: Expr) -> None:
        warp, lane = split(thread, WARP)
        warp_row, warp_column = split(warp, self.warps[1])
        first_token = tir.let(stage_at + warp_column * (self.octets * 8 * TOKEN_WORDS))
        slices = slices_of(self.format, memory, self.ring.weights_at(stage_at, warp_row), self.slices, lane)

        def take(half: Index) -> None:
            self.multiply_half(slices, half, self.read_tokens(memory, first_token, half, lane), sums)

        if self.format.half or self.octets <= 2:
            take(0)
            take(1)
        else:
            with device.rolled(0, 2) as half:
                take(half)

    def _share(
        self, tile: Array, sums: Array, sink: Sink, part: Index, thread: Expr
    ) -> Callable[[Expr, Expr], list[Expr]]:
        """Through shared memory, in the result's own order. The padding keeps the banks apart. Gives the reader."""
        token_step, row_step = (self.rows + 4, 1) if sink.pixels is None else (1, self._tile_tokens + 8)
        warp, lane = split(thread, WARP)
        (warp_row, warp_column), (group, member) = split(warp, self.warps[1]), split(lane, 4)
        with unrolled(self.slices) as index, unrolled(self.octets) as octet, unrolled(4) as i:
            row = (warp_row * self.slices + index) * SLICE_ROWS + group + (i >> 1) * 8
            token = (warp_column * self.octets + octet) * 8 + member * 2 + (i & 1)
            at = part * self._tile_words + token * token_step + row * row_step
            tile[at] = sums[(index * self.octets + octet) * 4 + i]
        device.barrier()

        def read(token: Expr, row: Expr) -> list[Expr]:
            at = token * token_step + row * row_step
            parts = [tile.load(number * self._tile_words + at, sink.width) for number in range(self.rings)]
            return [reduce(add, values) for values in zip(*parts, strict=True)]

        return read
