"""How a layer of another number type gets its input: from a kernel that converts it, or from the layer before."""

from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from sparsec import ir
from sparsec.epilogues import Scale
from sparsec.hardware import Cpu
from sparsec.ops import Chain
from sparsec.ops.quantised import FakeQuantise, Quantisation
from sparsec.passes.graph import Var
from sparsec.passes.lower.kernel_calls import kernel_call
from sparsec.passes.lower.operators import Lowering
from sparsec.schedules.cpu.encodings.conversion import Conversion, conversion_kernel
from sparsec.schedules.cpu.panel_layer import Handover


@dataclass(frozen=True)
class Feed:
    conversion: Conversion
    rounding: FakeQuantise | None = None  # the file's
    factors: bytes | None = None  # fp32, one for each input, which is multiplied by it first

    @property
    def fits_grid(self) -> bool:
        """To the whole tensor, which therefore cannot be converted as it is made."""
        return self.rounding is not None and self.rounding.grid is None

    @property
    def handover(self) -> Handover:
        return Handover(self.conversion, self.factors is not None)

    def constants(self) -> list[relax.Expr]:
        factors = np.frombuffer(self.factors, np.float32) if self.factors else np.ones(1, np.float32)
        return [grid_constant(self.rounding.grid if self.rounding else None), ir.constant(factors)]

    def result(self, panels: relax.Expr) -> relax.Type:
        count, features, width = ir.shape_of(panels)
        return relax.TensorType([count, self.conversion.lines(features), width], "int32")

    def converted(self, lowering: Lowering, tokens: relax.Expr, x: relax.Expr, reader: Var, cpu: Cpu) -> relax.Expr:
        """Layers with the same input and equal feeds share it."""

        if (scaled := lowering.shared.get((Scale, x))) and not self.fits_grid:
            source, factors = scaled
            factors = factors * np.frombuffer(self.factors, np.float32) if self.factors else factors
            return replace(self, factors=factors.tobytes()).converted(lowering, tokens, source, reader, cpu)

        def convert() -> relax.Expr:
            kernel = conversion_kernel(self.conversion, self.fits_grid, self.factors is not None, cpu)
            arguments = [tokens, ir.shape_of(x)[1], x, *self.constants()]
            return lowering.graph.emit(kernel_call(lowering.graph, kernel, arguments, self.result(x)), reader)

        return lowering.once((self, x), convert)


def note_scaling(lowering: Lowering, var: Var, chain: Chain) -> None:
    """A conversion can multiply each feature itself, as SmoothQuant's files need. The chain is then left unread."""
    (_, x, *_), step = lowering.graph.arguments(var), chain.epilogue[0] if len(chain.epilogue) == 1 else None
    if isinstance(step, Scale) and not step.shift.any() and ir.shape_of(x)[1] == ir.shape_of(var)[1]:
        lowering.shared[Scale, var] = x, step.factors.astype(np.float32)


def grid_constant(grid: Quantisation | None) -> relax.Expr:
    """As kernels take it. Those that have no fixed grid are given a plain one."""
    return ir.constant(np.array([grid.scale, grid.zero_point] if grid else [1, 0], np.float32))
