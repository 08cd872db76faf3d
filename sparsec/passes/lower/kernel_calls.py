"""Calls of the kernels that the schedules build."""

from collections.abc import Sequence

from tvm import relax, tirx

from sparsec import ir
from sparsec.ops import Kernel
from sparsec.passes.graph import Graph, Var

Arguments = Sequence[relax.Expr | int]


def kernel_call(
    graph: Graph, kernel: tirx.PrimFunc, arguments: Arguments, result: relax.Type, layers: tuple[str, ...] = ()
) -> relax.Call:
    """Also puts the kernel in the module."""
    values = [relax.prim_value(argument) if isinstance(argument, int) else argument for argument in arguments]
    return ir.call(Kernel(graph.add_kernel(kernel), layers), values, result)


def bind_kernel(
    graph: Graph, var: Var, kernel: tirx.PrimFunc, arguments: Arguments, layers: tuple[str, ...] = ()
) -> None:
    graph.replace(var, kernel_call(graph, kernel, arguments, var.ty, layers))
