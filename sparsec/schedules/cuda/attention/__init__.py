"""Attention as one kernel that never stores its scores, in the manner of FlashAttention (Dao et al., 2022).

A block takes some queries of one head through all the keys, and rescales its softmax as the maximum grows.
"""

from functools import cache

from tvm import tirx

from sparsec.ops.attention import Attention
from sparsec.schedules import tir
from sparsec.schedules.cuda.attention import lanes, tiles
from sparsec.schedules.cuda.attention.halves import HalfBlock
from sparsec.schedules.cuda.attention.head import Arguments


@cache
def attention_function(spec: Attention, half: bool, dtypes: tuple[str, ...]) -> tirx.PrimFunc:
    """f(the operator's arguments, batch, queries, keys, the mask's first three sizes if there is one, result).

    `dtypes` are those of the query, key, value and result. If `half`, the tensor cores multiply in fp16.
    """
    with tir.function("attention", (spec, half, dtypes, "cuda")) as function:
        arguments = Arguments(function, spec, dtypes)
        if max(spec.query.size, spec.value.size) > tiles.LARGEST_HEAD:
            lanes.emit(arguments)
        else:
            tir.either(
                arguments.queries < tiles.WARP_QUERIES,
                lambda: lanes.emit(arguments),
                lambda: tiles.emit(arguments, HalfBlock if half else tiles.FloatBlock),
            )
    return function.built
