"""Take the tokens that are routed to an expert out of a tensor, and put the expert's results back."""

from functools import cache

from tvm import tirx

from sparsec.schedules.tir import Register, either, function, index, let, loop, parallel, splat, when

_LANES = 16


@cache
def rank_tokens() -> tirx.PrimFunc:
    """(tokens, gates, ranks): for each token, how many before it have a gate that is not zero."""
    with function("rank_tokens", ()) as f:
        tokens, gates, ranks = f.integer("tokens"), f.pointer("gates"), f.pointer("ranks", "int64")
        count = Register(index(0))
        with loop(tokens) as token:
            ranks[token] = count.get()
            count.add(index(tirx.Not(tirx.EQ(gates[token], splat(0.0, 1)))))  # a NaN gate counts
        ranks[tokens] = count.get()
    return f.built


@cache
def count_tokens() -> tirx.PrimFunc:
    """(tokens, ranks, count)"""
    with function("count_tokens", ()) as f:
        tokens, ranks, count = f.integer("tokens"), f.pointer("ranks", "int64"), f.pointer("count", "int64")
        count[0] = ranks[tokens]
    return f.built


@cache
def gather_tokens(features: int) -> tirx.PrimFunc:
    """(tokens, ranks, x, y)"""
    with function("gather_tokens", features) as f:
        tokens, ranks, x, y = f.integer("tokens"), f.pointer("ranks", "int64"), f.pointer("x"), f.pointer("y")
        with parallel(tokens) as token, when(ranks[token] < ranks[token + 1]):
            target = y + let(ranks[token] * features)
            for first, end, lanes in _spans(features):
                with loop(first, end, lanes) as at:
                    target[at] = x.load(token * features + at, lanes)
    return f.built


@cache
def scatter_tokens(features: int) -> tirx.PrimFunc:
    """(tokens, ranks, gates, x, y): each result times its gate, and zeros for the other tokens."""
    with function("scatter_tokens", features) as f:
        tokens, ranks, gates = f.integer("tokens"), f.pointer("ranks", "int64"), f.pointer("gates")
        x, y = f.pointer("x"), f.pointer("y")
        with parallel(tokens) as token:
            source, gate = x + let(ranks[token] * features), let(gates[token])

            def store(routed: bool) -> None:
                for first, end, lanes in _spans(features):
                    with loop(first, end, lanes) as at:
                        value = source.load(at, lanes) * splat(gate, lanes) if routed else splat(0.0, lanes)
                        y[token * features + at] = value

            either(ranks[token] < ranks[token + 1], lambda: store(True), lambda: store(False))
    return f.built


def _spans(features: int) -> list[tuple[int, int, int]]:
    whole = features - features % _LANES
    return [span for span in ((0, whole, _LANES), (whole, features, 1)) if span[0] < span[1]]
