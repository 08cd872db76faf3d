"""Give each layer that has an integer format its input as 8-bit panels. Layers with one input share them."""

import numpy as np
import tvm
from tvm import relax

from sparsec import ir
from sparsec.formats.integer import Integer
from sparsec.hardware import Cpu
from sparsec.ops.panels import InPanels
from sparsec.ops.quantised import FakeQuantise, IntegerLinear, Quantisation
from sparsec.passes.graph import Graph, graph_pass
from sparsec.passes.lower.kernel_calls import kernel_call
from sparsec.schedules.cpu.integer.dot import dot_for
from sparsec.schedules.cpu.integer.panels import lines_for, quantise_kernel


def quantise_panels(cpu: Cpu) -> tvm.transform.Pass:
    def rewrite(graph: Graph) -> None:
        shared: dict[tuple[relax.Expr, FakeQuantise, bool], relax.Expr] = {}
        for var in graph:
            wrapper = graph.spec(var, InPanels)
            layer = wrapper.inner if wrapper else None
            if isinstance(layer, IntegerLinear) and isinstance(layer.format, Integer):
                tokens, x, *operands = graph.arguments(var)
                if (key := (x, layer.rounding, layer.format.gathered)) not in shared:
                    shared[key] = graph.emit(_quantised(graph, tokens, *key, cpu), var)
                graph.replace(var, ir.call(wrapper, [tokens, shared[key], *operands], var.ty))

    return graph_pass("QuantisePanels", rewrite)


def grid_constant(grid: Quantisation | None) -> relax.Expr:
    """As kernels take it. Those that have no fixed grid are given a plain one."""
    return ir.constant(np.array([grid.scale, grid.zero_point] if grid else [1, 0], np.float32))


def _quantised(
    graph: Graph, tokens: relax.Expr, x: relax.Expr, rounding: FakeQuantise, gathered: bool, cpu: Cpu
) -> relax.Expr:
    panels, features, width = ir.shape_of(x)
    assert isinstance(features, int)
    kernel = quantise_kernel(rounding.grid is None, gathered, dot_for(cpu))
    result = relax.TensorType([panels, lines_for(features), width], "int32")
    return kernel_call(graph, kernel, [tokens, features, x, grid_constant(rounding.grid)], result)
