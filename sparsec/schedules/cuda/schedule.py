"""What every family of product kernels offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from sparsec.formats.cuda import GpuFormat
from sparsec.schedules.cuda import widening
from sparsec.schedules.cuda.access import Sink, Source
from sparsec.schedules.cuda.device import Array
from sparsec.schedules.tir import Expr


@dataclass(frozen=True)
class Weights:
    """A packed weight, as the arguments of a function."""

    format: GpuFormat
    arrays: Mapping[str, Array]
    extent: Expr

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]

    def floats(self, at: Expr, count: int = 1) -> list[Expr]:
        """Consecutive values of a format that has one in each element."""
        if codes := self.format.codes:
            return [widening.to_float(codes, code) for code in self["values"].load(at, count)]
        return self["values"].floats(at, count)


class Block(NamedTuple):
    rows: int
    tokens: int
    warps: int
    step: int  # the slots of a row that it takes for each wait on memory


@dataclass(frozen=True)
class Schedule(ABC):
    """A format, a kernel family and its tile. Each is right for any number of tokens; they differ in speed."""

    family: ClassVar[str]
    label: ClassVar[str]  # for a layer's reason
    layers: ClassVar[tuple[str, ...]] = ("linear", "convolution")  # that it can run; there is "grouped" too
    format: GpuFormat

    @property
    @abstractmethod
    def block(self) -> Block: ...

    @property
    def tile(self) -> str:
        return f"{self.block.rows}x{self.block.tokens}"

    def takes(self, groups: int | None) -> bool:
        return ("linear" if groups is None else "convolution" if groups == 1 else "grouped") in self.layers

    @property
    def name(self) -> str:
        """Such as "nm2:4_f16_mma_128x128"."""
        return f"{self.format.name}_{self.format.numbers}_{self.family}_{self.tile}"

    @abstractmethod
    def emit(self, source: Source, weights: Weights, sink: Sink) -> None:
        """Write the launches."""
