"""Chains and attention on a GPU."""

from typing import cast

from tvm import relax

from sparsec import ir
from sparsec.epilogues.step import step_constants
from sparsec.ops import Chain
from sparsec.ops.attention import Attention
from sparsec.ops.cache import Room
from sparsec.passes.graph import Var
from sparsec.passes.lower.kernel_calls import Arguments, bind_kernel
from sparsec.passes.lower.operators import Lowering
from sparsec.passes.shapes import simplified, tokens_of
from sparsec.schedules.cuda.attention import attention_function
from sparsec.schedules.cuda.chain import chain_function


def lower_chain(lowering: Lowering, var: Var) -> None:
    graph = lowering.graph
    if chain := graph.spec(var, Chain):
        tensors, constants = graph.arguments(var), map(ir.constant, step_constants(chain.epilogue))
        dtypes = [ir.dtype_of(tensor) for tensor in tensors]
        function = chain_function(chain.epilogue, cast(int, ir.shape_of(var)[-1]), dtypes, ir.dtype_of(var))
        bind_kernel(graph, var, function, [*tensors, *constants, tokens_of(var)])


def lower_attention(lowering: Lowering, var: Var) -> None:
    graph = lowering.graph
    if spec := graph.spec(var, Attention):
        arguments = graph.arguments(var)
        sizes = [ir.shape_of(var)[0], *(ir.shape_of(arguments[at])[-2] for at in (0, 1))]
        dtypes = tuple(ir.dtype_of(tensor) for tensor in (*arguments[:3], var))
        function = attention_function(spec, lowering.options.precision < 32, dtypes)
        mask_sizes = ir.shape_of(arguments[-1])[:3] if spec.masked else []
        caches = [tensor for heads, tensor in zip(spec.operands, arguments, strict=False) if heads.layout == "cache"]
        rooms: Arguments = [graph.emit(ir.call(Room(), [cache], relax.ShapeType(ndim=1)), var) for cache in caches]
        if spec.packed:
            sequences, length = simplified(ir.shape_of(arguments[-3])[0] - 1), ir.shape_of(arguments[-1])[3]
            sizes, rooms = [sequences, length, length], [sizes[1]] * 3
        bind_kernel(graph, var, function, [*arguments, *sizes, *mask_sizes, *rooms])
