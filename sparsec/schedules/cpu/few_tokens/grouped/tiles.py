"""Walk a band in register tiles of some slabs of rows by some tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tvm import tirx

from sparsec.formats.few_tokens.grouped import STREAMS, Grouped
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.widened import load_weights
from sparsec.schedules.cpu.few_tokens.band import Band, band_routine
from sparsec.schedules.cpu.few_tokens.grouped.digits import Digits
from sparsec.schedules.tir import Expr, Index, Pointer, divide, let, loop, remainder

_ROWS = 8  # digits of tokens that share the unpacking of a weight


@dataclass(frozen=True)
class Row:
    """One digit of one token."""

    factors: Pointer
    words: Pointer
    sums: Pointer  # from the tile's first row


@dataclass(frozen=True)
class Tile:
    format: Grouped
    cpu: Cpu
    band: Band
    number: Expr  # in the layer
    streams: Sequence[Index]
    rows: Sequence[Row]
    cold: bool  # whether the weights are likely to come from memory

    def place(self, span: Expr, stream: Index) -> Expr:
        """Of a slab's scales and zero-points."""
        return (self.number * self.format.coding.spans + span) * self.format.tile + stream * self.format.slab

    def scales(self, span: Expr, stream: Index, first: int, lanes: int) -> Expr:
        return let(load_weights(self.band.arrays["scales"], self.place(span, stream) + first, lanes, self.cpu))


def multiply_tiles(
    format: Grouped, dtypes: Mapping[str, str], cpu: Cpu, multiply: Callable[[Tile], None], many: bool
) -> tirx.PrimFunc:
    """`x` and `columns` come from `round_inputs`. Unless there may be `many` tokens, they are taken one at a time."""
    coding, sums = format.coding, cpu.registers // 2
    with band_routine(format.name, dtypes, (coding, format.slab, cpu, many)) as (routine, band):
        with loop(0, band.height, format.tile) as first:
            number = let(divide(band.first + first, format.tile))

            def take(start: Index, end: Index, tokens: int, streams: int) -> None:
                with loop(0, STREAMS, streams) as stream, loop(start, end, tokens) as token:
                    digits = Digits(band.x, band.columns, coding).from_token(token)
                    rows = [
                        Row(*digits.row(at, digit), band.sums + ((token + at) * band.height + first))
                        for at in range(tokens)
                        for digit in range(coding.digits)
                    ]
                    own = [stream + at for at in range(streams)] if streams < STREAMS else range(STREAMS)
                    multiply(Tile(format, cpu, band, number, own, rows, tokens == 1))

            together = _ROWS // coding.digits if many else 1
            whole = let(band.tokens - remainder(band.tokens, together)) if together > 1 else 0
            if together > 1:
                take(0, whole, together, cpu.registers // 16)
            take(whole, band.tokens, 1, STREAMS if STREAMS * coding.digits <= sums * 3 // 2 else 2)
    return routine.built
