"""Attention as one kernel that never stores its scores, in the manner of FlashAttention (Dao et al., 2022).

A block takes some queries of one head through all the keys, and rescales its softmax as the maximum grows.
"""

from functools import cache

from tvm import tirx

from sparsec.ops.attention import Attention
from sparsec.schedules import tir
from sparsec.schedules.cuda.attention import lanes, tiles
from sparsec.schedules.cuda.attention.head import Arguments


@cache
def attention_function(spec: Attention) -> tirx.PrimFunc:
    """f(the operator's arguments, batch, queries, keys, the mask's first three sizes if there is one, result)."""
    with tir.function("attention", (spec, "cuda")) as function:
        arguments = Arguments(function, spec)
        if max(spec.query.size, spec.value.size) > tiles.LARGEST_HEAD:
            lanes.emit(arguments)
        else:
            tir.either(
                arguments.queries < tiles.WARP_QUERIES, lambda: lanes.emit(arguments), lambda: tiles.emit(arguments)
            )
    return function.built
