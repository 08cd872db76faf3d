"""What every family of product kernels offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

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


@dataclass(frozen=True)
class Schedule(ABC):
    """A format, a kernel family and its tile. Each is right for any number of tokens; they differ in speed."""

    family: ClassVar[str]
    label: ClassVar[str]  # for a layer's reason
    format: GpuFormat

    @property
    @abstractmethod
    def tile(self) -> str: ...

    @property
    def name(self) -> str:
        """Such as "nm2:4_f16_mma_128x128"."""
        return f"{self.format.name}_{self.format.numbers}_{self.family}_{self.tile}"

    @abstractmethod
    def emit(self, source: Source, weights: Weights, sink: Sink) -> None:
        """Write the launches."""
