"""Take the tokens that are routed to an expert out of a tensor, and put the expert's results back."""

from tvm import tirx

from sparsec.schedules.tir import Function, Register, either, index, kernel, let, loop, parallel, splat, when

_LANES = 16


@kernel("rank_tokens")
def rank_tokens(f: Function) -> None:
    """(tokens, gates, ranks): for each token, how many before it have a gate that is not zero."""
    tokens, gates, ranks = f.integer("tokens"), f.pointer("gates"), f.pointer("ranks", "int64")
    count = Register(index(0))
    with loop(tokens) as token:
        ranks[token] = count.get()
        count.add(index(tirx.Not(tirx.EQ(gates[token], splat(0.0, 1)))))  # a NaN gate counts
    ranks[tokens] = count.get()


@kernel("count_tokens")
def count_tokens(f: Function) -> None:
    """(tokens, ranks, count)"""
    tokens, ranks, count = f.integer("tokens"), f.pointer("ranks", "int64"), f.pointer("count", "int64")
    count[0] = ranks[tokens]


@kernel("gather_tokens")
def gather_tokens(f: Function, features: int) -> None:
    """(tokens, ranks, x, y)"""
    tokens, ranks, x, y = f.integer("tokens"), f.pointer("ranks", "int64"), f.pointer("x"), f.pointer("y")
    with parallel(tokens) as token, when(ranks[token] < ranks[token + 1]):
        target = y + let(ranks[token] * features)
        for first, end, lanes in _spans(features):
            with loop(first, end, lanes) as at:
                target[at] = x.load(token * features + at, lanes)


@kernel("scatter_tokens")
def scatter_tokens(f: Function, features: int) -> None:
    """(tokens, ranks, gates, x, y): each result times its gate, and zeros for the other tokens."""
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


def _spans(features: int) -> list[tuple[int, int, int]]:
    whole = features - features % _LANES
    return [span for span in ((0, whole, _LANES), (whole, features, 1)) if span[0] < span[1]]
