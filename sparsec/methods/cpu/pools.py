"""Pools of fp32 images."""

from sparsec import ir
from sparsec.epilogues.sequence import Steps
from sparsec.hardware import Cpu
from sparsec.passes.geometry import POOLS, pool_geometry
from sparsec.passes.graph import Var
from sparsec.passes.lower.kernel_calls import bind_kernel
from sparsec.passes.lower.operators import Lowering
from sparsec.passes.shapes import is_float_tensor
from sparsec.schedules.cpu.convolution.stencil import Stencil, can_slide, stencil_kernel


def lower_pool(cpu: Cpu, lowering: Lowering, var: Var) -> None:
    """A window that is too large to unroll is left to the default schedule."""
    graph = lowering.graph
    if graph.operator(var) not in POOLS or not is_float_tensor(var):
        return
    (x,), pool = graph.arguments(var), graph.attributes(var)
    geometry = pool_geometry(pool, x, var)
    if geometry.window and can_slide(geometry.window) and not pool.ceil_mode:
        mean = "padded_mean" if pool.count_include_pad or not any(map(int, pool.padding)) else "mean"
        kind, steps = "max" if "max" in str(graph.operator(var)) else mean, Steps.of(())
        kernel = stencil_kernel(Stencil.fitted(kind, geometry.window, geometry.usual_output, cpu.lanes), steps)
        bind_kernel(graph, var, kernel, [*geometry.sizes, x, ir.constant(steps.constants())])
