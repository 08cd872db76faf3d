"""Whole numbers for an fp32 model, with no calibration: each token and each row has a scale in each tile of inputs.

Sums of 16 bits cannot overflow, since tokens and rows are scaled to fixed lengths, and by the Cauchy-Schwarz inequality
no sum is larger than the product of those.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import scipy.sparse
from tvm import tirx

from sparsec.formats.words import WORD, Word
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.encoding import CHUNK, Chunk, Encoding, Packer, Segment, side_by_side
from sparsec.schedules.cpu.integer.dot import Dot, as_type, byte_pairs, joined, rounded_products
from sparsec.schedules.tir import Expr, Register, lanes_of, let, loop, splat, when
from sparsec.sparsity.matrix import Matrix

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits
_MARGIN = 0.9999  # for the rounding of a length in fp32
_SAFE, _SHIFT = 2.0**48, 2.0**72  # the squares of values within a factor of the first from 1 are ordinary numbers
_NEGLIGIBLE = 2.0**-108  # its inverse, times a level, is still finite


@dataclass(frozen=True)
class Limits:
    """In levels, before rounding."""

    peak: float
    length: float = math.inf


@dataclass(frozen=True)
class Scaled(Encoding):
    """A segment's record is its scale and, where inputs are stored with an offset, the sum that undoes it."""

    in_place = False
    scales_tiles = True

    @property
    def offset(self) -> int:
        """Added to the inputs' levels, for an instruction that wants them unsigned."""
        return 0

    @property
    def instruction(self) -> str:
        return "short_multiply"

    @property
    def unit(self) -> float:
        """The product of levels that a sum of 1 stands for."""
        return 1.0

    @property
    def record(self) -> int:
        return 1 + bool(self.offset)

    @property
    @abstractmethod
    def input_limits(self) -> Limits: ...

    @abstractmethod
    def weight_limits(self, tile: int) -> Limits:
        """Their length is that of the rounded levels."""

    def encode(self, weight: Matrix, tile: int) -> tuple[Matrix, np.ndarray]:
        csr, limits, (rows, columns) = weight.csr, self.weight_limits(tile), weight.shape
        segments = np.repeat(np.arange(rows), np.diff(csr.indptr)) + csr.indices // tile * rows
        starts = np.flatnonzero(np.diff(segments, prepend=-1))
        counts = np.diff(starts, append=len(segments))
        lengths = np.sqrt(np.add.reduceat(np.square(csr.data, dtype=np.float64), starts))
        peaks = np.maximum.reduceat(np.abs(csr.data), starts)
        scales = np.maximum(lengths / (limits.length - np.sqrt(counts) / 2), peaks / np.float64(limits.peak))
        levels = np.rint(csr.data / scales.repeat(counts)).astype(np.float32)

        table = np.zeros((math.ceil(columns / tile) * rows, self.record), np.int32)
        table[segments[starts], 0] = (scales * self._factor).astype(np.float32).view(np.int32)
        if self.offset:
            undoing = -self.offset * np.add.reduceat(levels.astype(np.int64), starts)
            table[segments[starts], 1] = undoing if self._whole else undoing.astype(np.int16).repeat(2).view(np.int32)
        return Matrix(scipy.sparse.csr_array((levels, csr.indices, csr.indptr), weight.shape)), table.ravel()

    def decode(self, stored: np.ndarray, table: np.ndarray, tile: int) -> np.ndarray:
        scales = table[:: self.record].view(np.float32).reshape(-1, len(stored)).T / self._factor
        return stored * scales.repeat(tile, axis=1)[:, : stored.shape[1]]

    def rounded(self, x: np.ndarray, tile: int) -> np.ndarray:
        limits, parts = self.input_limits, []
        for part in np.split(x, range(tile, x.shape[1], tile), axis=1):
            scales = np.maximum(abs(part).max(axis=1) / limits.peak, np.linalg.norm(part, axis=1) / limits.length)
            scales = np.where(scales > 0, scales / _MARGIN, 1)[:, None]
            parts.append(np.rint(part / scales) * scales)
        return np.concatenate(parts, axis=1)

    def packer(self, chunk: Chunk) -> Packer:
        lanes, inverses = chunk.cpu.lanes, []
        for number, scale in enumerate(_scales(chunk, self.input_limits)):
            chunk.scales[number * lanes] = scale
            ordinary = scale > splat(_NEGLIGIBLE / self.input_limits.peak, lanes)
            inverses.append(let(tirx.Select(ordinary, splat(1.0, lanes) / scale, splat(0.0, lanes))))

        def pack(vectors: Sequence[tuple[Expr, int]]) -> Expr:
            rounder = splat(_ROUNDER + self.offset, lanes)
            return side_by_side([vector * inverses[number] + rounder for vector, number in vectors])

        return pack

    def zero(self, segment: Segment, cpu: Cpu) -> Expr:
        cells = splat(segment.record[1] if self.offset else tirx.const(0, "int32"), cpu.lanes)
        return cells if self._whole else as_type(cells, "int16")

    def widened(self, sums: Expr, segment: Segment, cpu: Cpu) -> Expr:
        """A 16-bit sum is moved to the top of its lane, which its scale allows for."""
        if not self._whole:
            cells = let(as_type(sums, "int32"))
            sixteen, top = (splat(bits, cpu.lanes, "int32") for bits in (16, -1 << 16))
            sums = joined(cells << sixteen, cells & top)
        tokens = lanes_of(sums)
        factor = splat(tirx.reinterpret("float32", segment.record[0]), tokens)
        return let(sums.astype(f"float32x{tokens}") * factor) * segment.scales.load(0, tokens)

    @property
    def _whole(self) -> bool:
        """Whether a sum has 32 bits."""
        return self.word.bytes == WORD

    @property
    def _factor(self) -> float:
        return self.unit if self._whole else self.unit / 2**16


@dataclass(frozen=True)
class Q15(Scaled):
    """Fractions of 16 bits. The instruction keeps the rounded upper half of a product: pmulhrsw, sqrdmulh."""

    bits = 16
    name = "q15"
    word = Word(1, "int16")
    unit = 2.0**15
    spare = 2
    chains = 4
    input_limits = Limits(32767, 32767)

    def longest_tile(self, density: float) -> float:
        return 192

    def weight_limits(self, tile: int) -> Limits:
        return Limits(32767, (32767 - tile / 2) * self.unit / (32767 + math.sqrt(tile) / 2))

    def multiply_add(self, sums: Expr | None, inputs: Expr, weights: Expr, cpu: Cpu) -> Expr:
        return sums + rounded_products(inputs, weights, cpu)


@dataclass(frozen=True)
class BytePairs(Scaled):
    """Bytes with 16-bit sums, for x86 without VNNI: one pmaddubsw multiplies twice as many as one pmulhrsw.

    The sums may wrap around on the way. The two lengths share 15 bits, and a row with few weights needs less of them.
    """

    length: int = 200  # of a token

    bits = 8
    name = "q7"
    word = Word(2, "int8")
    offset = 128
    spare = 2
    chains = 4

    @property
    def input_limits(self) -> Limits:
        return Limits(127, self.length)

    def fitted(self, density: float) -> "BytePairs":
        return BytePairs(200 if density > 0.6 else 260 if density > 0.25 else 330)

    def longest_tile(self, density: float) -> float:
        return 128 if density > 0.6 else 192

    def weight_limits(self, tile: int) -> Limits:
        return Limits(64, 32767 / (self.length + math.sqrt(tile) / 2))  # so that a pair cannot saturate

    def multiply_add(self, sums: Expr | None, inputs: Expr, weights: Expr, cpu: Cpu) -> Expr:
        return sums + byte_pairs(inputs, weights)


@dataclass(frozen=True)
class ByteQuads(Scaled):
    """Bytes with 32-bit sums, where one instruction multiplies four and cannot saturate: vpdpbusd, sdot."""

    dot: Dot = field(repr=False)

    bits = 8
    name = "q7"
    word = Word(WORD, "int8")
    input_limits = Limits(127)

    @property
    def offset(self) -> int:
        return 0 if self.dot.signed else 128

    @property
    def spare(self) -> int:
        return self.dot.spare

    @property
    def instruction(self) -> str:
        return self.dot.name

    def longest_tile(self, density: float) -> float:
        return 384

    def weight_limits(self, tile: int) -> Limits:
        return Limits(127)

    def multiply_add(self, sums: Expr | None, inputs: Expr, weights: Expr, cpu: Cpu) -> Expr:
        return self.dot.accumulate(sums, inputs, weights)


def _scales(chunk: Chunk, limits: Limits) -> list[Expr]:
    """What a level stands for in each token. It is NaN for a token that has a NaN or an infinity."""
    lanes, numbers = chunk.cpu.lanes, range(CHUNK)
    one, zero, magnitude = splat(1.0, lanes), splat(0.0, lanes), splat(2**31 - 1, lanes, "int32")
    bits = [Register(splat(0, lanes, "int32")) for _ in numbers]  # as which a NaN is the greatest
    squares, shifts = [Register(zero) for _ in numbers], [Register(one) for _ in numbers]
    measures_length = math.isfinite(limits.length)
    with loop(chunk.inputs) as feature:
        for number in numbers:
            vector = let(chunk.read(feature, number))
            bits[number].set(tirx.max(bits[number].get(), as_type(vector, "int32") & magnitude))
            if measures_length:
                squares[number].add(vector * vector)
    peaks, scales = [let(as_type(own.get(), "float32")) for own in bits], []
    for number, peak, square, shift in zip(numbers, peaks, squares, shifts, strict=True):
        scale = peak * splat(1 / (limits.peak * _MARGIN), lanes)
        if measures_length:
            small = tirx.Select(tirx.all(peak < splat(1 / _SAFE, lanes), peak > zero), splat(_SHIFT, lanes), one)
            shift.set(tirx.Select(peak > splat(_SAFE, lanes), splat(1 / _SHIFT, lanes), small))
            with when(tirx.any(*(tirx.Shuffle([shift.get()], [lane]) != splat(1.0, 1) for lane in range(lanes)))):
                square.set(zero)
                with loop(chunk.inputs) as feature:
                    vector = let(chunk.read(feature, number) * shift.get())
                    square.add(vector * vector)
            by_length = tirx.sqrt(square.get()) * splat(1 / (limits.length * _MARGIN), lanes) / shift.get()
            scale = tirx.max(scale, by_length)
        scales.append(let(tirx.Select(peak < splat(math.inf, lanes), scale, splat(math.nan, lanes))))
    return scales
