"""Determinants by Gaussian elimination, and Fourier transforms whose length is a power of two."""

from dataclasses import dataclass

from tvm import tirx

from sparsec.schedules import tir
from sparsec.schedules.cpu.default.work import spread
from sparsec.schedules.tir import Expr, Pointer

ROW_MULTIPLE = 8  # of a matrix while it is eliminated


@tir.kernel("determinant")
def determinant(f: tir.Function, dtype: str) -> None:
    """Takes the matrices, their count, their side and a pitch. Gives the results, and room for rows of that pitch."""
    x, count, side, pitch = f.pointer("x", dtype), f.integer("count"), f.integer("side"), f.integer("pitch")
    y, room = f.pointer("y", dtype), f.pointer("room", dtype)
    with spread(count, count * side * side * (tir.divide(side, ROW_MULTIPLE) + 1)) as number:
        matrix, y[number] = room + tir.let(number * side * pitch), tirx.const(1, dtype)
        with tir.loop(side) as row:
            matrix[(row + 1) * pitch - ROW_MULTIPLE] = tir.splat(0, ROW_MULTIPLE, dtype)
            with tir.loop(side) as column:
                matrix[row * pitch + column] = x[(number * side + row) * side + column]
        with tir.loop(side) as step:
            y[number] = y[number] * exchange_rows(matrix, side, pitch, step)
            first = tir.let(step + 1 - tir.remainder(step + 1, ROW_MULTIPLE))  # earlier columns no longer count
            with tir.loop(step + 1, side) as row:
                factor = tir.splat(multiple_of_pivot(matrix, pitch, step, row), ROW_MULTIPLE)
                with tir.loop(first, side, ROW_MULTIPLE) as column:
                    own, taken = (matrix.load(at * pitch + column, ROW_MULTIPLE) for at in (row, step))
                    matrix[row * pitch + column] = own - factor * taken


def exchange_rows(matrix: Pointer, side: Expr, pitch: Expr, step: Expr) -> Expr:
    """Bring the column's largest entry to the diagonal. Returns the determinant's factor for this step."""
    best, height = tir.Register(step), tir.Register(tirx.abs(matrix[step * pitch + step]))
    with tir.loop(step + 1, side) as row:
        own = tir.let(tirx.abs(matrix[row * pitch + step]))
        with tir.when(tirx.Or(own > height.get(), tirx.isnan(own))):
            best.set(row)
            height.set(own)
    chosen = tir.let(best.get())
    with tir.when(chosen > step), tir.loop(step, side) as column:
        upper, lower = (tir.Register(matrix[row * pitch + column]) for row in (step, chosen))
        matrix[step * pitch + column], matrix[chosen * pitch + column] = lower.get(), upper.get()
    pivot = tir.let(matrix[step * pitch + step])
    return tirx.Select(chosen > step, -pivot, pivot)


def multiple_of_pivot(matrix: Pointer, pitch: Expr, step: Expr, row: Expr) -> Expr:
    """Of the step's row, that clears this row's entry."""
    pivot, zero = tir.let(matrix[step * pitch + step]), tirx.const(0, str(matrix.buffer.dtype))
    return tir.let(tirx.Select(tirx.EQ(pivot, zero), zero, matrix[row * pitch + step] / pivot))


@dataclass(frozen=True)
class Transform:
    """The arguments of a kernel for `ops.algebra.Butterflies`. The stages go back and forth between y's two tensors."""

    x: Pointer
    roots: Pointer
    stages: Expr
    root_count: Expr
    size: Expr  # of the real parts
    y: Pointer

    @staticmethod
    def declare(f: tir.Function, dtype: str) -> "Transform":
        pointers = [f.pointer(name, dtype) for name in ("x", "roots")]
        sizes = [f.integer(name) for name in ("stages", "root_count", "size")]
        return Transform(pointers[0], pointers[1], sizes[0], sizes[1], sizes[2], f.pointer("y", dtype))

    def before(self, stage: Expr) -> Pointer:
        return self.y + tir.let(((self.stages - stage) & 1) * 2 * self.size)

    def width(self, stage: Expr) -> Expr:
        """How many pairs share a root. A stage has two to the power of its number of such groups."""
        return tir.let(self.size >> (stage + 1))

    def join(self, stage: Expr, group: Expr, column: Expr, lanes: int) -> None:
        """Some pairs of a stage, in Stockham's order, which needs no sorting."""
        width, angle = self.width(stage), tir.let(group << (self.stages - 1 - stage))
        source, target = self.before(stage) + (2 * group * width + column), self.before(stage + 1)
        cosine, sine = (tir.let(tir.splat(self.roots[part * self.root_count + angle], lanes)) for part in (0, 1))
        even, odd = ([tir.let(source.load(part * self.size + at, lanes)) for part in (0, 1)] for at in (0, width))
        for part, turned in enumerate(map(tir.let, (odd[0] * cosine - odd[1] * sine, odd[0] * sine + odd[1] * cosine))):
            at = part * self.size + group * width + column
            target[at], target[at + (self.size >> 1)] = even[part] + turned, even[part] - turned


@tir.kernel("butterflies")
def butterflies(f: tir.Function, dtype: str, lanes: int) -> None:
    transform = Transform.declare(f, dtype)
    start = transform.before(tir.index(0))
    with tir.loop(2 * transform.size) as at:
        start[at] = transform.x[at]
    with tir.loop(transform.stages) as stage:
        width = transform.width(stage)
        whole = tir.let(width - tir.remainder(width, lanes))
        with spread(tir.index(1) << stage, 2 * transform.size) as group:
            for first, end, count in ((0, whole, lanes), (whole, width, 1)):
                with tir.loop(first, end, count) as column:
                    transform.join(stage, group, column, count)
