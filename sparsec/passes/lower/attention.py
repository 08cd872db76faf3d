"""Turn attention, and the tiling of its mask, into calls of their kernels."""

import math

import tvm
from tvm import relax

from sparsec import ir
from sparsec.hardware import Cpu
from sparsec.ops.attention import PlacedAttention, TileMask
from sparsec.ops.cache import Room
from sparsec.passes.graph import Graph, Var, graph_pass
from sparsec.passes.lower.kernel_calls import bind_kernel
from sparsec.passes.shapes import float_tensor, simplified
from sparsec.schedules.cpu.attention import attention_kernel
from sparsec.schedules.cpu.attention.chunk import chunk_width
from sparsec.schedules.cpu.attention.mask import tile_mask_kernel


def lower_attention(cpu: Cpu) -> tvm.transform.Pass:
    def rewrite(graph: Graph) -> None:
        tiled: dict[relax.Expr, Var] = {}  # layers share their mask
        for var in graph:
            if placed := graph.spec(var, PlacedAttention):
                arguments = graph.arguments(var)
                if placed.attention.masked:
                    mask = arguments.pop()
                    if mask not in tiled:
                        tiled[mask] = _tile(graph, mask, chunk_width(cpu), var)
                    arguments += [tiled[mask], *ir.shape_of(tiled[mask])[:3], mask, *ir.shape_of(mask)[:3]]
                for heads, tensor in zip(placed.attention.operands, arguments[3:6], strict=True):
                    if heads.layout == "cache":
                        arguments.append(graph.emit(ir.call(Room(), [tensor], relax.ShapeType(ndim=1)), var))
                bind_kernel(graph, var, attention_kernel(placed, cpu), arguments)

    return graph_pass("LowerAttention", rewrite)


def _tile(graph: Graph, mask: relax.Expr, width: int, before: Var) -> Var:
    *leading, queries, keys = ir.shape_of(mask)
    tiles = float_tensor(*leading, simplified((queries + width - 1) // width), simplified(keys + 1), width)
    var = graph.emit(ir.call(TileMask(), [mask], tiles), before)
    bind_kernel(graph, var, tile_mask_kernel(width), [simplified(math.prod(leading)), queries, keys, mask])
    return var
