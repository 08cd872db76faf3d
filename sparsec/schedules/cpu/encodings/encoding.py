"""What formats, kernels and the cost model ask of a number type."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self, TypeAlias

import numpy as np
from tvm import tirx

from sparsec.epilogues import Bias, Residual
from sparsec.epilogues.sequence import Steps
from sparsec.formats.words import WORD, Word
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.integer.dot import as_type
from sparsec.schedules.cpu.panel_steps import PanelSteps, StepData
from sparsec.schedules.cpu.panels import PANEL
from sparsec.schedules.tir import Expr, Index, Pointer, lanes_of, splat
from sparsec.sparsity.matrix import Matrix

CHUNK = 4  # vectors of tokens that are converted together

# From fp32 vectors, each with its number in the chunk, one int32 vector that has their bits side by side in each lane.
Packer: TypeAlias = Callable[[Sequence[tuple[Expr, int]]], Expr]


@dataclass(frozen=True)
class Chunk:
    """Some tokens of one group of a layer's inputs, about to be converted."""

    cpu: Cpu
    read: Callable[[Index, int], Expr]  # an input's vector with this number
    inputs: Expr
    scales: Pointer  # room for a number for each token, which the product is shown
    grid: Pointer  # the scale and the zero-point, where the file has them


@dataclass(frozen=True)
class Segment:
    """One row's part in one tile of inputs, for one vector of tokens."""

    record: Pointer  # its line of the table that `encode` made
    scales: Pointer  # what the conversion left for these tokens


@dataclass(frozen=True)
class Band:
    """Some rows of a layer's result on one panel."""

    on: PanelSteps
    y: Pointer
    rows: Expr
    data: StepData
    table: Pointer
    scales: Pointer
    multiply: Callable[[], None]  # emits the product


@dataclass(frozen=True)
class Encoding(ABC):
    """What a stored weight means, how inputs are converted, and which instruction multiplies how many.

    A converted input has as many bits as a weight. Where a word is narrower than a 32-bit lane, the lane has two
    tokens: one of a vector's first half, and one of its second.
    """

    bits: ClassVar[int]  # the precision that allows it
    converts: ClassVar[bool] = True  # whether its inputs are other than fp32
    tabled: ClassVar[bool] = True  # its table precedes the format's arrays, and its name follows the format's
    exact: ClassVar[bool] = False  # it is for the layers that the file has quantised, and no others
    reads_levels: ClassVar[bool] = False  # `encode` is given the file's levels and scales, and not their products
    result: ClassVar[str] = "float32"  # of the sums in memory
    in_place: ClassVar[bool] = True  # sums in registers are of that type too
    overwrites: ClassVar[bool] = False  # the product starts from zero, not from what the result holds
    scales_tiles: ClassVar[bool] = False  # so it needs a format that has tiles
    coarse: ClassVar[bool] = False  # another type of as many bits is more accurate

    @property
    @abstractmethod
    def name(self) -> str:
        """What follows the format's in a layer's: "q15"."""

    @property
    @abstractmethod
    def word(self) -> Word: ...

    @property
    def dtype(self) -> str:
        """Of the array that holds the values."""
        return self.word.dtype

    @property
    def tile(self) -> int | None:
        """The inputs of a tile, where the weight's own scales decide that."""
        return None

    @property
    def record(self) -> int:
        """The 32-bit numbers that the table has for each segment."""
        return 0

    @property
    def spare(self) -> int:
        """The vector registers that a multiplication needs, besides those of its inputs and its sums."""
        return 1

    @property
    def chains(self) -> int:
        """Independent sums that keep the processor busy: two multipliers with a latency of four."""
        return 8

    @property
    def instruction(self) -> str:
        """The cost model's name for multiplying one vector."""
        return "multiply"

    @property
    def stride(self) -> int:
        """The 32-bit cells that one input takes in a panel."""
        return PANEL * np.dtype(self.word.dtype).itemsize // WORD

    def tokens(self, cpu: Cpu) -> int:
        """In a vector."""
        return cpu.lanes * WORD // self.word.bytes

    def fitted(self, density: float) -> Self:
        """For a weight with this share of non-zeros."""
        return self

    def longest_tile(self, density: float) -> float:
        """That is accurate enough."""
        return math.inf

    def encode(self, weight: Matrix, tile: int) -> tuple[Matrix, np.ndarray]:
        """The numbers that a format is to store, and an int32 table, such as [tile][row][record]."""
        return weight, np.zeros(0, np.int32)

    def decode(self, stored: np.ndarray, table: np.ndarray, tile: int) -> np.ndarray:
        """What the stored numbers mean."""
        return stored

    def stored(self, values: np.ndarray) -> np.ndarray:
        """The numbers that a format has packed as fp32, in the array that kernels read."""
        return values.astype(self.dtype, copy=False)

    def rounded(self, x: np.ndarray, tile: int) -> np.ndarray:
        """What the conversion makes of [tokens, inputs]. The loss of a type of under 16 bits is estimated with it."""
        return x

    def packer(self, chunk: Chunk) -> Packer:
        """It may first read the chunk, to find its scales."""
        raise NotImplementedError

    def declare(self, cpu: Cpu) -> None:  # noqa: B027
        """Emit what its instructions need, once in each product."""

    def weights(self, values: Pointer, cpu: Cpu) -> Expr:
        """One stored word, in every lane."""
        whole = tirx.reinterpret(f"int{8 * self.word.bytes}", values.load(0, self.word.inputs))
        return as_type(splat(whole, self.tokens(cpu)), "int32")

    def zero(self, segment: Segment, cpu: Cpu) -> Expr:
        """Where a vector of sums starts."""
        return splat(0, self.tokens(cpu), self.result)

    @abstractmethod
    def multiply_add(self, sums: Expr | None, inputs: Expr, weights: Expr, cpu: Cpu) -> Expr:
        """In a type whose words form runs, the sums are the run's, and None at its start."""

    def carry(self, sums: Expr, run: Expr, cpu: Cpu) -> Expr:
        """Add a finished run."""
        raise NotImplementedError

    def widened(self, sums: Expr, segment: Segment, cpu: Cpu) -> Expr:
        """What a tile adds to the result."""
        return sums

    def compute(self, band: Band, steps: Steps) -> None:
        """The product with the steps after it. Sums may come in any order, so leading ones are its starting value."""
        start, rest = steps.split(lambda step: not isinstance(step, Bias | Residual))
        band.on.run(start, None, band.y, band.rows, band.data)
        band.multiply()
        if rest:
            band.on.run(rest, band.y, band.y, band.rows, band.data.after(start))


def side_by_side(fields: Sequence[Expr]) -> Expr:
    """The low bits of each 32-bit vector, the first one's lowest. What lies above them cannot reach a neighbour."""
    bits, lanes = 32 // len(fields), lanes_of(fields[0])
    mask = splat((1 << bits) - 1, lanes, "uint32")
    cells = as_type(fields[0], "uint32") & mask
    for place, field in enumerate(fields[1:], 1):
        cells |= (as_type(field, "uint32") & mask) << splat(place * bits, lanes, "uint32")
    return as_type(cells, "int32")
