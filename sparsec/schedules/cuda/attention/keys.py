"""Attention for a few queries, as in a decoder's step: a block for each, whose threads share out the keys.

Eight lanes take a key, each with four of every 32 features. Every such subwarp keeps a softmax of its own, and these
are joined at the end.
"""

from tvm import tirx

from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.attention.head import Arguments, Operand, Softmax
from sparsec.schedules.cuda.device import blocks_of, real, split, unrolled
from sparsec.schedules.tir import Expr

LARGEST_HEAD = 256
_THREADS, _LANES, _RUN = 256, 8, 4
_SUBWARPS = _THREADS // _LANES
_IN_FLIGHT = 512  # features of the keys and values that a subwarp loads before it uses any


def emit(arguments: Arguments) -> None:
    spec = arguments.spec
    together = min(max(_IN_FLIGHT // (spec.key.size + spec.value.size), 1), 1 if spec.key.rotated else 4)
    width = blocks_of(spec.value.size, _LANES * _RUN) * _LANES * _RUN
    with arguments.launch(1, _THREADS) as (head, token, thread):
        subwarp, lane = split(thread, _LANES)

        def read(operand: Operand, token: Expr) -> list[Expr]:
            firsts = range(0, operand.heads.size, _LANES * _RUN)
            return [value for first in firsts for value in operand.read_run(token, first + lane * _RUN, _RUN)]

        query, sums, softmax = read(head.query, token), device.zeros(width // _LANES), Softmax(1, 1)
        with device.loop(0, head.key.tokens, _SUBWARPS * together) as first:
            keys = [tir.let(first + turn * _SUBWARPS + subwarp) for turn in range(together)]
            loaded = [(read(head.key, key), read(head.value, key)) for key in keys]
            products = [sum(a * b for a, b in zip(query, key, strict=True)) for key, _ in loaded]
            scores = [
                head.score(device.across_lanes(each, _LANES), token, key)
                for each, key in zip(products, keys, strict=True)
            ]
            weights, shrink = softmax.weigh(0, scores)
            for i in range(width // _LANES):
                sums[i] = sum(
                    (weight * value[i] for weight, (_, value) in zip(weights, loaded, strict=True)), sums[i] * shrink
                )

        shrink, parts = (
            softmax.shrink_to(0, lambda top: device.across_threads(top, thread, _THREADS, tirx.max)),
            device.shared(_SUBWARPS * width),
        )
        with unrolled(width // _LANES // _RUN) as run:
            parts.store(
                subwarp * width + (run * _LANES + lane) * _RUN, [sums[run * _RUN + i] * shrink for i in range(_RUN)]
            )
        mass = device.across_threads(softmax.mass(0) * shrink, thread, _THREADS) / real(
            _LANES
        )  # its barrier serves the parts
        with tir.when(thread < spec.value.size):
            total = device.zeros(1)
            with device.loop(0, _SUBWARPS) as part:
                total[0] += parts[part * width + thread]
            head.store(token, thread, [total[0]], mass)
