"""The register tile that every panel product accumulates in, whatever its number type."""

from collections.abc import Iterator, Sequence

from tvm import tirx

from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.encoding import Segment
from sparsec.schedules.cpu.encodings.widened import load_weights
from sparsec.schedules.cpu.integer.dot import interleave
from sparsec.schedules.cpu.panels import PANEL, register_groups
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.tir import Expr, Index, Pointer, Register, divide, let, prefetch, splat


def most_vectors(cpu: Cpu, rows: int, sharing: int, spare: int = 1, picks: int = 1) -> int:
    """How wide a tile of `rows` can be, when `sharing` of them use each vector of the input.

    A word that is gathered from so many `picks` comes in as many vectors, and needs registers to interleave them.
    """
    free = cpu.registers - spare - (2 * picks if picks > 1 else 0)
    return max(free // (rows + (sharing > 1)) // picks, 1) * picks


def weight(values: Pointer, at: Index, cpu: Cpu) -> Expr:
    """One stored weight as fp32, in every lane."""
    return let(splat(load_weights(values, at, 1, cpu), cpu.lanes))


def tiles(
    on: Operands,
    rows: Sequence[Expr],
    sharing: int = 1,
    number: Index = 0,
    *,
    picks: int = 1,
    late: bool = False,
    first: bool | Expr = False,
) -> Iterator["Tile"]:
    """Cover the panel's width for these rows, in the tile of inputs with this number. Each is stored after its turn.

    A `late` one reads the output last. The `first` one for its rows sets them, if the encoding overwrites.
    """
    encoding, most = on.encoding, most_vectors(on.cpu, len(rows), sharing, on.encoding.spare, picks)
    records = [on.table + (number * on.rows + row) * encoding.record for row in rows]
    if encoding.record:
        prefetch(records[0] + on.rows * encoding.record)
    for token, count in register_groups(on.vectors // picks, most // picks, picks * encoding.tokens(on.cpu)):
        places = [token + vector * encoding.tokens(on.cpu) for vector in range(count * picks)]
        scales = on.scales + number * PANEL
        homes = [
            [(on.y + row * PANEL + place, Segment(record, scales + place)) for place in places]
            for row, record in zip(rows, records, strict=True)
        ]
        tile = Tile(on, homes, divide(token, picks * encoding.tokens(on.cpu) // on.cpu.lanes), late, first)
        yield tile
        tile.store()


class Tile:
    """Some vectors of some rows of the output, held in registers from `__init__` to `store`."""

    def __init__(
        self, on: Operands, homes: list[list[tuple[Pointer, Segment]]], start: Index, late: bool, first: bool | Expr
    ) -> None:
        self.start = start  # of its tokens, in a line of x
        self._encoding, self._cpu, self._homes = on.encoding, on.cpu, homes
        self._late, self._tokens = late or not on.encoding.in_place, on.encoding.tokens(on.cpu)
        self._sums = [[Register(self._opening(*home, first)) for home in row] for row in homes]
        self._runs: dict[Register, Expr] = {}

    def multiply_add(self, x: Pointer | Sequence[Pointer], rows: Sequence[int], values: Pointer) -> None:
        """Add one word of the input, or one gathered from several lines, to each of `rows`, whose weights stand in
        that order at `values`."""
        encoding, lanes = self._encoding, self._cpu.lanes
        lines = [x] if isinstance(x, Pointer) else x
        loads = [[line.load(at * lanes, lanes) for line in lines] for at in range(len(self._sums[0]) // len(lines))]
        inputs = [vector for some in loads for vector in interleave(some, encoding.word.dtype)]
        if len(rows) > 1:
            inputs = [let(vector) for vector in inputs]
        for position, row in enumerate(rows):
            weights = let(encoding.weights(values + position * encoding.word.inputs, self._cpu))
            for total, vector in zip(self._sums[row], inputs, strict=True):
                if encoding.word.run:
                    self._runs[total] = let(encoding.multiply_add(self._runs.get(total), vector, weights, self._cpu))
                else:
                    total.set(encoding.multiply_add(total.get(), vector, weights, self._cpu))

    def end_run(self) -> None:
        """After as many words as were packed to be added in 16 bits."""
        for total, run in self._runs.items():
            total.set(self._encoding.carry(total.get(), run, self._cpu))
        self._runs = {}

    def store(self) -> None:
        """A row may be named twice. Its first place then has all its weights, and that one is stored last."""
        for homes, sums in zip(zip(*self._homes, strict=True), zip(*self._sums, strict=True), strict=True):
            results = [self._closing(home[0], home[1], total.get()) for home, total in zip(homes, sums, strict=True)]
            for (home, _), result in reversed(list(zip(homes, results, strict=True))):
                home[0] = result

    def _opening(self, home: Pointer, segment: Segment, first: bool | Expr) -> Expr:
        zero, held = self._encoding.zero(segment, self._cpu), home.load(0, self._tokens)
        if self._late:
            return zero
        return tirx.if_then_else(first, zero, held) if self._encoding.overwrites else held

    def _closing(self, home: Pointer, segment: Segment, sums: Expr) -> Expr:
        return (
            let(self._encoding.widened(sums, segment, self._cpu) + home.load(0, self._tokens)) if self._late else sums
        )
