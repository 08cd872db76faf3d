"""Take a convolution's sums through the epilogue and into the output image."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache

from tvm import tirx

from sparsec.epilogues.sequence import Steps
from sparsec.formats.convolution.tiling import Tiling
from sparsec.schedules.cpu.convolution.edges import store_before
from sparsec.schedules.tir import Expr, Function, Index, Pointer, function, let, loop, smaller, splat, when


@dataclass(frozen=True)
class Results:
    """The output and all that the steps read, placed at some channel and pixel."""

    steps: Steps
    constants: Pointer  # [constant][outputs]
    outputs: Expr
    plane: Expr  # pixels of one channel
    operands: Sequence[Pointer]
    y: Pointer

    @staticmethod
    def declare(f: Function, steps: Steps, outputs: Expr | None = None, plane: Expr | None = None) -> "Results":
        """Takes the sizes that are not given, then the constants, the operands and the output."""
        outputs = f.integer("outputs") if outputs is None else outputs
        plane = f.integer("plane") if plane is None else plane
        constants = f.pointer("constants")
        operands = [f.pointer(f"operand{number}") for number in range(steps.operand_count)]
        return Results(steps, constants, outputs, plane, operands, f.pointer("y"))

    @property
    def arguments(self) -> list[Pointer | Expr]:
        return [self.outputs, self.plane, self.constants, *self.operands, self.y]

    def at(self, channel: Index, pixel: Index = 0) -> "Results":
        offset = let(channel * self.plane + pixel)
        operands = [operand + offset for operand in self.operands]
        return Results(self.steps, self.constants + channel, self.outputs, self.plane, operands, self.y + offset)

    def channel_constants(self, lanes: int) -> list[Expr]:
        count = self.steps.constant_count
        return [let(splat(self.constants[number * self.outputs], lanes)) for number in range(count)]

    def finished(self, sums: Expr, constants: Sequence[Expr], pixel: Index, lanes: int) -> Expr:
        return self.steps.apply(sums, constants, [operand.load(pixel, lanes) for operand in self.operands])


@cache
def finishing_routine(steps: Steps, tiling: Tiling, spread: int) -> tirx.PrimFunc:
    """(sums, rows, first, vectors, step, columns, room, *results): store one strip, from its vector `first` on.

    A vector of sums has `spread` pixels for each lane. The vectors are `step` pixels apart. Nothing is written beyond
    `columns` pixels of one, or from `room` on.
    """
    lanes, width = tiling.lanes * spread, tiling.strip_width * spread
    piece = min(width, tiling.lanes)
    with function("finish_pixels", (steps, lanes, width, piece, tiling.vectors)) as f:
        sums = f.pointer("sums")
        rows, first, vectors, step, columns, room = f.integers("rows", "first", "vectors", "step", "columns", "room")
        results = Results.declare(f, steps)
        with loop(rows) as row:
            own = results.at(row)
            constants = own.channel_constants(piece)
            with loop(first, vectors) as number:
                for at in range(0, width, piece):
                    total, pixel = (
                        sums.load((row * tiling.vectors + number) * lanes + at, piece),
                        let(number * step + at),
                    )
                    left = let(smaller(room - pixel, columns - at))
                    with when(left > 0) if at else nullcontext():
                        store_before(own.y + pixel, own.finished(total, constants, pixel, piece), left)
    return f.built
