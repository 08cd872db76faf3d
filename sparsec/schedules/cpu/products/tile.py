"""The register tile that every panel product accumulates in."""

from collections.abc import Sequence

from sparsec.hardware import Cpu
from sparsec.schedules.cpu.narrow import load_weights
from sparsec.schedules.tir import Expr, Index, Pointer, Register, let, splat


def most_vectors(cpu: Cpu, rows: int, sharing: int) -> int:
    """How wide a tile of `rows` can be, when `sharing` of them use each vector of the input."""
    return max((cpu.registers - 1) // (rows + (sharing > 1)), 1)


def weight(values: Pointer, at: Index, cpu: Cpu) -> Expr:
    """One stored weight, in every lane."""
    return let(splat(load_weights(values, at, 1, cpu), cpu.lanes))


class Tile:
    """Some vectors of some rows of the output, held in registers from `__init__` to `store`."""

    def __init__(self, rows: Sequence[Pointer], vectors: int, cpu: Cpu) -> None:
        lanes = cpu.lanes
        self._rows, self._lanes, self._cpu = rows, lanes, cpu
        self._places = range(0, vectors * lanes, lanes)
        self._sums = [[Register(row.load(at, lanes)) for at in self._places] for row in rows]

    def multiply_add(self, x: Pointer, rows: Sequence[int], values: Pointer) -> None:
        """Add one feature of the input to each of `rows`, whose weights stand in that order at `values`."""
        inputs = [x.load(at, self._lanes) for at in self._places]
        if len(rows) > 1:
            inputs = [let(vector) for vector in inputs]
        for position, row in enumerate(rows):
            factor = weight(values, position, self._cpu)
            for total, vector in zip(self._sums[row], inputs, strict=True):
                total.add(factor * vector)

    def store(self) -> None:
        for row, sums in zip(self._rows, self._sums, strict=True):
            for at, total in zip(self._places, sums, strict=True):
                row[at] = total.get()
