"""Between integer convolutions and max pools, images stay in planes of levels."""

import math
from dataclasses import dataclass

from tvm import relax, tirx

from sparsec import ir
from sparsec.epilogues.requantise import Requantise
from sparsec.epilogues.sequence import Steps
from sparsec.formats.convolution.tiling import Window
from sparsec.hardware import Cpu
from sparsec.ir import Size
from sparsec.methods.cpu.feeds import grid_constant
from sparsec.ops.quantised import IntegerConvolution, Quantisation
from sparsec.passes.geometry import pool_geometry
from sparsec.passes.graph import Graph, Var
from sparsec.passes.lower.kernel_calls import Arguments, kernel_call
from sparsec.passes.lower.operators import Lowering
from sparsec.passes.shapes import simplified
from sparsec.schedules.cpu.convolution.sizes import Sizes
from sparsec.schedules.cpu.integer import planes, unfold
from sparsec.schedules.cpu.integer.convolution import Finish
from sparsec.schedules.cpu.integer.dot import dot_for

_MOST_POOLED = 64  # taps, which the kernel unrolls


def lower_pool_of_levels(cpu: Cpu, lowering: Lowering, var: Var) -> None:
    if lowering.graph.operator(var) in ("nn.max_pool1d", "nn.max_pool2d"):
        images = images_of(lowering, cpu)
        if result := images.pool(var):
            images.hold(var, result)


def images_of(lowering: Lowering, cpu: Cpu) -> "Images":
    return lowering.once(Images, lambda: Images(lowering.graph, cpu))


@dataclass(frozen=True)
class Planes:
    tensor: relax.Expr
    grid: relax.Expr
    fixed: Quantisation | None = None  # the same grid, where it is known when compiling


@dataclass(frozen=True)
class Ending:
    """What follows a convolution's sums."""

    finish: Finish
    operands: list[relax.Expr]  # each with its grid
    grid: Quantisation | None


class Images:
    """Each result is turned back into an fp32 image, and the graph drops those that nothing goes on reading."""

    def __init__(self, graph: Graph, cpu: Cpu) -> None:
        self._graph, self._cpu, self._dot = graph, cpu, dot_for(cpu)
        self._planes: dict[relax.Expr, Planes] = {}
        self._quantised: dict[tuple[relax.Expr, Quantisation | None], Planes] = {}

    def hold(self, var: Var, result: Planes) -> None:
        self._planes[var] = result
        kernel = planes.from_planes_kernel(ir.dtype_of(result.tensor), self._cpu.lanes)
        self._graph.replace(var, kernel_call(self._graph, kernel, [*_counts(var), result.tensor, result.grid], var.ty))

    def ending(self, var: Var, layer: IntegerConvolution) -> Ending:
        last, operands = layer.epilogue[-1], self._graph.arguments(var)[1:]
        grid = Quantisation(last.scale, last.zero_point) if isinstance(last, Requantise) else None
        steps = Steps.of(layer.epilogue[:-1] if grid else layer.epilogue)
        others = [self._planes.get(operand) or self._converted(operand, "float32", None, var) for operand in operands]
        finish = Finish(steps, tuple(ir.dtype_of(other.tensor) for other in others), "uint8" if grid else "float32")
        return Ending(finish, [part for other in others for part in (other.tensor, other.grid)], grid)

    def convolve(
        self, var: Var, layer: IntegerConvolution, kernel: tirx.PrimFunc, arguments: Arguments, ending: Ending
    ) -> None:
        """The kernel takes what its ending needs after these arguments."""
        grid, finish = grid_constant(ending.grid), ending.finish
        arguments = [*arguments, ir.constant(finish.steps.constants()), *ending.operands, grid]
        call = kernel_call(self._graph, kernel, arguments, _plane_type(var, finish.result), (layer.origin.name,))
        self.hold(var, Planes(self._graph.emit(call, var), grid, ending.grid))

    def pool(self, var: Var) -> Planes | None:
        (x,), pool = self._graph.arguments(var), self._graph.attributes(var)
        source = self._planes.get(x)
        if not source or not source.fixed or math.prod(map(int, pool.pool_size)) > _MOST_POOLED:
            return None
        geometry = pool_geometry(pool, x, var)
        copies = self.unfold(source.tensor, grid_constant(None), geometry.window, geometry.sizes, var)
        call = kernel_call(
            self._graph, unfold.max_pool_kernel(geometry.window), [*geometry.sizes, copies], _plane_type(var, "uint8")
        )
        return Planes(self._graph.emit(call, var), source.grid, source.fixed)

    def unfold(
        self, levels: relax.Expr, grid: relax.Expr, window: Window, sizes: Sizes[Size], reader: Var
    ) -> relax.Expr:
        copies = unfold.Copies(window)
        shape = [simplified(sizes.batch * sizes.channels * copies.count), simplified(copies.pitch(sizes))]
        call = kernel_call(
            self._graph, unfold.unfold_kernel(window), [*sizes, levels, grid], relax.TensorType(shape, "uint8")
        )
        return self._graph.emit(call, reader)

    def levels(self, image: relax.Expr, grid: Quantisation | None, reader: Var) -> Planes:
        """With no grid, one is fitted."""
        if grid and (held := self._planes.get(image)) and held.fixed == grid:
            return held
        if (image, grid) not in self._quantised:
            self._quantised[image, grid] = self._converted(image, "uint8", grid, reader)
        return self._quantised[image, grid]

    def _converted(self, image: relax.Expr, dtype: str, grid: Quantisation | None, reader: Var) -> Planes:
        held = grid_constant(grid)
        if dtype == "uint8" and grid is None:
            fit = kernel_call(
                self._graph, planes.fit_grid_kernel(self._dot), [math.prod(ir.shape_of(image)), image], held.ty
            )
            held = self._graph.emit(fit, reader)
        kernel = planes.to_planes_kernel(dtype, self._dot)
        call = kernel_call(self._graph, kernel, [*_counts(image), image, held], _plane_type(image, dtype))
        return Planes(self._graph.emit(call, reader), held, grid)


def _counts(image: relax.Expr) -> tuple[Size, Size]:
    """Of its planes, and of the pixels in each."""
    shape = ir.shape_of(image)
    return simplified(math.prod(shape[:2])), simplified(math.prod(shape[2:]))


def _plane_type(image: relax.Expr, dtype: str) -> relax.Type:
    count, pixels = _counts(image)
    return relax.TensorType([count, simplified(planes.pitch_of(pixels))], dtype)
