"""Attention as one kernel that never stores its scores, in the manner of FlashAttention (Dao et al., 2022).

A block takes some queries of one head through all the keys, and rescales its softmax as the maximum grows.
"""

from sparsec.ops.attention import Attention
from sparsec.schedules import tir
from sparsec.schedules.cuda.attention import keys, lanes, tiles
from sparsec.schedules.cuda.attention.halves import HalfBlock
from sparsec.schedules.cuda.attention.head import Arguments


@tir.kernel("attention")
def attention_function(function: tir.Function, spec: Attention, half: bool, dtypes: tuple[str, ...]) -> None:
    """f(the operator's arguments, batch, queries, keys, the mask's first three sizes, each cache's room, result).

    A packed batch has the sizes of the padded one, and each operand has a room: the count of all the kept tokens.
    `dtypes` are those of the query, key, value and result. If `half`, the tensor cores multiply in fp16.
    """
    arguments = Arguments(function, spec, dtypes)
    size, block = max(spec.query.size, spec.value.size), HalfBlock if half else tiles.FloatBlock

    def for_many_queries() -> None:
        if size <= tiles.LARGEST_HEAD:
            tiles.emit(arguments, block)
        else:
            lanes.emit(arguments)

    if size <= keys.LARGEST_HEAD:
        tir.either(arguments.queries < tiles.WARP_QUERIES, lambda: keys.emit(arguments), for_many_queries)
    else:
        for_many_queries()
