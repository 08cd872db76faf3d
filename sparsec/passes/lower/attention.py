"""Turn attention, and the tiling of its mask, into calls of their kernels."""

from tvm import relax

from sparsec import ir
from sparsec.hardware import Cpu
from sparsec.ir import Size
from sparsec.ops.attention import PlacedAttention
from sparsec.ops.cache import Room
from sparsec.passes.graph import Graph, Var, block_pass
from sparsec.passes.lower.kernel_calls import Arguments, bind_kernel, kernel_call
from sparsec.passes.shapes import float_tensor, simplified
from sparsec.schedules.cpu.attention import attention_kernel
from sparsec.schedules.cpu.attention.mask import list_size, tile_mask_kernel
from sparsec.schedules.cpu.attention.pairs import multiplies_pairs
from sparsec.schedules.cpu.attention.products import chunk_width


@block_pass
def lower_attention(graph: Graph, cpu: Cpu, precision: int) -> None:
    tiled: dict[tuple[object, ...], Arguments] = {}  # layers share their mask
    for var, placed in graph.each(PlacedAttention):
        spec, arguments = placed.attention, graph.arguments(var)
        if spec.masked:
            mask, packing = arguments.pop(), [arguments.pop() for _ in range(2 * spec.packed)][::-1]
            skips = not spec.grids.masked  # a grid's lowest value does not hide a key
            if (key := (mask, skips, *packing)) not in tiled:
                tiled[key] = _tile(graph, mask, packing, skips, chunk_width(cpu), var)
            arguments += [*tiled[key], *(packing[:1] or [mask, *ir.shape_of(mask)[:3]])]
            arguments[0] = _sequences(packing[0]) if packing else arguments[0]
        for heads, tensor in zip(spec.operands, arguments[3:6], strict=True):
            if heads.layout == "cache":
                arguments.append(graph.emit(ir.call(Room(), [tensor], relax.ShapeType(ndim=1)), var))
        bind_kernel(graph, var, attention_kernel(placed, cpu, multiplies_pairs(spec, cpu, precision)), arguments)


def _sequences(offsets: relax.Expr) -> Size:
    return simplified(ir.shape_of(offsets)[0] - 1)


def _tile(graph: Graph, mask: relax.Expr, packing: list[relax.Expr], skips: bool, width: int, before: Var) -> Arguments:
    """The arguments that `TiledMask` declares."""
    sequences, heads, queries, keys = ir.shape_of(mask)
    grid = [_sequences(packing[0]) if packing else sequences, heads, simplified((queries + width - 1) // width)]
    types = [float_tensor(*grid, keys, width), relax.TensorType([*grid, simplified(list_size(keys))], "int64")]
    arguments = [*grid[:2], queries, keys, mask, *([sequences, *packing] if packing else [])]
    call = kernel_call(graph, tile_mask_kernel(width, skips, bool(packing)), arguments, relax.TupleType(types))
    both = graph.emit(call, before)
    return [*(graph.emit(relax.TupleGetItem(both, at), before) for at in range(2)), *grid, keys]
