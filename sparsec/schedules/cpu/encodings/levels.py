"""The arithmetic of a quantised file: 8-bit inputs on one grid, whole weights, and exact 32-bit sums."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from tvm import tirx

from sparsec.epilogues import Scale
from sparsec.epilogues.sequence import Steps
from sparsec.formats.words import WORD, Word
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.encoding import Band, Chunk, Encoding, Packer
from sparsec.schedules.cpu.integer.dot import Dot, as_type, byte_pairs, half_pairs, joined
from sparsec.schedules.cpu.integer.quantiser import Quantiser
from sparsec.schedules.cpu.panels import PANEL, chunks, for_width
from sparsec.schedules.tir import Expr, Function, Pointer, invoke, kernel, lanes_of, let, loop, splat
from sparsec.sparsity.matrix import Matrix


@dataclass(frozen=True)
class Levels(Encoding):
    """The table has each row's sum. Where products are first added in 16 bits, a run of words is widened at once."""

    dot: Dot = field(repr=False)
    inputs: int = WORD  # of a word. Pairs need no second round of interleaving, but cost more to widen.

    bits = 8
    name = "int8"
    exact = True
    result = "int32"
    overwrites = True

    @property
    def word(self) -> Word:
        return Word(self.inputs, "int8", splits=True, run=int(self.dot.saturating))

    @property
    def spare(self) -> int:
        return self.dot.spare

    @property
    def chains(self) -> int:
        return 4 if self.dot.saturating else 8

    @property
    def instruction(self) -> str:
        return "short_multiply" if self.dot.saturating else self.dot.name

    def encode(self, weight: Matrix, tile: int) -> tuple[Matrix, np.ndarray]:
        sums = weight.csr.astype(np.int32) if weight.sparsity > 0.5 else weight.dense().astype(np.int32)
        return weight, sums.sum(axis=1).astype(np.int32)

    def packer(self, chunk: Chunk) -> Packer:
        quantiser = Quantiser(let(chunk.grid[0]), let(chunk.grid[1]), self.dot)
        chunk.scales[0], chunk.scales[1] = quantiser.scale, quantiser.stored_zero.astype("float32")
        return lambda vectors: quantiser.pack([vector for vector, _ in vectors])

    def multiply_add(self, sums: Expr | None, inputs: Expr, weights: Expr, cpu: Cpu) -> Expr:
        if not self.dot.saturating:
            return self.dot.accumulate(sums, inputs, weights)
        products = byte_pairs(inputs, weights)
        if sums is None or self.inputs == WORD:
            return products if sums is None else sums + products
        # It cannot saturate, but LLVM would reorder plain additions until the registers ran out.
        return tirx.call_llvm_pure_intrin(str(sums.ty), "llvm.sadd.sat", sums, products)

    def carry(self, sums: Expr, run: Expr, cpu: Cpu) -> Expr:
        both, low, sixteen = (splat(bits, cpu.lanes, "int32") for bits in (0x10001, 1, 16))
        if self.inputs == WORD:
            return sums + half_pairs(run, both)
        return sums + joined(half_pairs(run, low), as_type(run, "int32") >> sixteen)

    def compute(self, band: Band, steps: Steps) -> None:
        """The sums take the place of the results, and a single pass does all that follows the product."""
        on, data = band.on, band.data
        band.multiply()
        arguments = (band.y, band.scales, band.table, band.rows, on.width, data.constants, data.features)
        invoke(_finishing_routine(steps, on.cpu, on.widths), *arguments, *data.operands[: steps.operand_count])


class RowSums:
    """Turns one row's sums into results. `excess` is what the input's zero-point added to each."""

    def __init__(self, steps: Steps, scale: Expr, excess: Expr, constants: Pointer, features: Expr) -> None:
        assert isinstance(steps.steps[0], Scale)  # the weight's, which takes the input's scale too
        factor, *others = (constants[number * features] for number in range(steps.constant_count))
        self._steps, self._excess, self._scalars = steps, let(excess), [*map(let, (factor * scale, *others))]

    def finished(self, sums: Expr, operands: Sequence[Expr]) -> Expr:
        lanes = lanes_of(sums)
        value = (sums - splat(self._excess, lanes)).astype(f"float32x{lanes}")
        return self._steps.apply(value, [splat(scalar, lanes) for scalar in self._scalars], operands)


@kernel("integer_steps")
def _finishing_routine(f: Function, steps: Steps, cpu: Cpu, widths: tuple[int, ...]) -> None:
    y, grid, row_sums = f.pointer("y"), f.pointer("grid"), f.pointer("row_sums", "int32")
    rows, width = f.integer("rows"), f.integer("width")
    constants, features = f.pointer("constants"), f.integer("features")
    operands = [f.pointer(f"operand{number}") for number in range(steps.operand_count)]
    scale, zero = let(grid[0]), let(grid[1].astype("int32"))

    def finish(width: int) -> None:
        with loop(rows) as row:
            own = RowSums(steps, scale, zero * row_sums[row], constants + row, features)
            for token, lanes in chunks(width, cpu):
                at = row * PANEL + token
                sums = as_type(y.load(at, lanes), "int32")
                y[at] = own.finished(sums, [operand.load(at, lanes) for operand in operands])

    for_width(width, widths, finish)
