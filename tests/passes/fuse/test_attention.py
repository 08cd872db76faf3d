import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsec import compiler, ir
from sparsec.ops.attention import Attention
from sparsec.options import Options
from sparsec.passes.graph import values_of
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.networks import LOWEST, join_heads, kernels, specs, split_heads

HEADS, SIZE = 4, 16
FEATURES = HEADS * SIZE
RNG = np.random.default_rng(1)


def fused(model):
    return specs(compiler.plan(model, Options()), Attention)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def tokens(*shapes, **extra):
    """Feeds for `x`, each with what the functions in `extra` make of its batch and length."""
    return [{"x": normal(b, t, FEATURES)} | {name: make(b, t) for name, make in extra.items()} for b, t in shapes]


def projected(g, counts=(HEADS,) * 3):
    x = g.input("x", ["b", "t", FEATURES])
    return [split_heads(g, g.linear(x, FEATURES, count * SIZE, 0.7), count, SIZE) for count in counts]


def attend(g, q, k, v, adjust=lambda scores: scores):
    scores = g.op("Mul", g.op("MatMul", q, g.op("Transpose", k, perm=(0, 1, 3, 2))), 0.25)
    return g.op("MatMul", g.op("Softmax", adjust(scores), axis=-1), v)


def finish(g, context, *others):
    return g.model(g.linear(join_heads(g, context, FEATURES), FEATURES, 8, 0.5), *others)


def causal(_batch, length):
    return np.tril(np.ones((length, length), bool))


def rotate(g, x, cos, sin, by_halves):
    first, second = g.op("Split", x, axis=-1, num_outputs=2, outputs=2)
    if by_halves:
        real = g.op("Sub", g.op("Mul", first, cos), g.op("Mul", second, sin))
        return g.op("Concat", real, g.op("Add", g.op("Mul", sin, first), g.op("Mul", second, cos)), axis=-1)
    return g.op("Add", g.op("Mul", x, cos), g.op("Mul", g.op("Concat", g.op("Neg", second), first, axis=-1), sin))


def repeat_heads(g, x, count):
    wide = g.op("Expand", g.op("Unsqueeze", x, [2]), [1, 1, HEADS // count, 1, 1])
    return g.op("Reshape", wide, g.op("Concat", g.op("Shape", x, end=1), [HEADS, -1, SIZE], axis=0))


@pytest.mark.parametrize(
    "shape", [["b", 1, 1, "t"], ["t", "t"], [1, HEADS, "t", "t"], ["b", HEADS, "t", "t"], ["t", 1]]
)
def test_additive_masks(shape):
    def mask(b, t):
        sizes = [{"b": b, "t": t}.get(size, size) for size in shape]
        return np.where(RNG.random(sizes) < 0.4, LOWEST, normal(*sizes))

    g = Graph()
    model = finish(g, attend(g, *projected(g), lambda scores: g.op("Add", g.input("mask", shape), scores)))
    assert [spec.masked for spec in fused(model)] == [True]
    assert_matches_onnxruntime(model, *tokens((1, 1), (3, 9), (2, 70), mask=mask))


def test_a_padding_mask_is_not_expanded():
    g = Graph()

    def adjust(scores):
        hidden = g.op("Sub", 1.0, g.op("Expand", g.input("mask", ["b", 1, 1, "t"]), g.op("Shape", scores)))
        return g.op("Where", g.op("Cast", hidden, to=9), LOWEST, scores)

    model = finish(g, attend(g, *projected(g), adjust))
    values = values_of(compiler.plan(model, Options()).ir_module["main"].body)
    (call,) = (value for value in values if ir.spec_of(value, Attention))
    assert ir.shape_of(call.args[-1])[1:3] == [1, 1]
    assert_matches_onnxruntime(model, *tokens((3, 30), mask=lambda b, t: np.float32(RNG.random((b, 1, 1, t)) < 0.6)))


def test_a_causal_choice_then_a_scale_then_padding():
    g = Graph()

    def adjust(scores):
        chosen = g.op("Where", g.input("causal", ["t", "t"], "bool"), scores, LOWEST)
        return g.op("Add", g.op("Div", chosen, 2.0), g.input("padding", ["b", 1, 1, "t"]))

    model = finish(g, attend(g, *projected(g), adjust))
    assert [spec.scale for spec in fused(model)] == [0.125]
    feeds = tokens((2, 5), (1, 131), causal=causal, padding=lambda b, t: normal(b, 1, 1, t))
    assert_matches_onnxruntime(model, *feeds)


@pytest.mark.parametrize("cleaned", [False, True])
@pytest.mark.parametrize("queries", [1, 20])
def test_a_query_that_sees_no_key(cleaned, queries):
    g = Graph()
    q, k, v = g.input("q", [1, 2, queries, SIZE]), g.input("k", [1, 2, SIZE, 7]), g.input("v", [1, 2, 7, SIZE])
    weights = g.op("Softmax", g.op("Add", g.op("MatMul", q, k), g.input("mask", [2, queries, 7])), axis=-1)
    model = g.model(g.op("MatMul", g.op("Where", g.op("IsNaN", weights), 0.0, weights) if cleaned else weights, v))
    mask = normal(2, queries, 7)
    mask[1, 0] = -np.inf
    feed = {"q": normal(1, 2, queries, SIZE), "k": normal(1, 2, SIZE, 7), "v": normal(1, 2, 7, SIZE), "mask": mask}
    assert [spec.zero_nan for spec in fused(model)] == [cleaned]
    (result,) = assert_matches_onnxruntime(model, feed).run(None, feed)
    assert (result[0, 1, 0] == 0).all() if cleaned else np.isnan(result[0, 1, 0]).all()


def test_large_scores_do_not_show_through_a_filler():
    g = Graph()
    q, k, v = g.input("q", [2, 9, SIZE]), g.input("k", [2, SIZE, 7]), g.input("v", [2, 7, SIZE])
    chosen = g.op("Where", g.input("mask", [2, 1, 7], "bool"), g.op("MatMul", q, k), -1e9)
    model = g.model(g.op("MatMul", g.op("Softmax", chosen, axis=-1), v))
    mask = np.arange(7) < np.reshape([0, 4], (2, 1, 1))
    assert len(fused(model)) == 1
    feed = {"q": 20 * normal(2, 9, SIZE), "k": normal(2, SIZE, 7), "v": normal(2, 7, SIZE), "mask": mask}
    assert_matches_onnxruntime(model, feed)


@pytest.mark.parametrize("by_halves", [False, True])
@pytest.mark.parametrize("count", [1, 2])
def test_rotary_with_grouped_heads(by_halves, count):
    g, width = Graph(), SIZE // (1 + by_halves)
    q, k, v = projected(g, (HEADS, count, count))
    cos, sin = g.input("cos", ["t", width]), g.input("sin", ["b", 1, "t", width])
    q, k = (rotate(g, x, cos, sin, by_halves) for x in (q, k))
    model = finish(g, attend(g, q, repeat_heads(g, k, count), repeat_heads(g, v, count)))
    (spec,) = fused(model)
    assert [(heads.count, heads.rotated) for heads in spec.operands] == [(HEADS, SIZE), (count, SIZE), (count, 0)]
    tables = {"cos": lambda _, t: normal(t, width), "sin": lambda b, t: normal(b, 1, t, width)}
    assert_matches_onnxruntime(model, *tokens((1, 1), (3, 23), (1, 90), **tables))


def rotate_neighbours(g, x, cos, sin, width, stacked):
    """As GPT-J does, or with the pairs stacked, as the first Llama did."""

    def woven(first, second):
        pairs = g.op("Concat", g.op("Unsqueeze", first, [4]), g.op("Unsqueeze", second, [4]), axis=4)
        return g.op("Reshape", pairs, [0, 0, 0, width])

    if not stacked:
        even, odd = (g.op("Slice", x, [start], [width], [3], [2]) for start in (0, 1))
        return g.op("Add", g.op("Mul", x, cos), g.op("Mul", woven(g.op("Neg", odd), even), sin))
    even, odd = (g.op("Gather", g.op("Reshape", x, [0, 0, 0, width // 2, 2]), at, axis=4) for at in (0, 1))
    real = g.op("Sub", g.op("Mul", even, cos), g.op("Mul", odd, sin))
    return woven(real, g.op("Add", g.op("Mul", even, sin), g.op("Mul", odd, cos)))


@pytest.mark.parametrize(
    ("style", "width", "heads_first"),
    [("halves", 4, True), ("neighbours", SIZE, True), ("neighbours", 6, False), ("stacked", SIZE, False)],
)
def test_partial_and_interleaved_rotary(style, width, heads_first):
    g, entries = Graph(), width // (1 + (style == "stacked"))
    packed = g.op("Reshape", g.linear(g.input("x", ["b", "t", FEATURES]), FEATURES, 3 * FEATURES), [0, 0, HEADS, -1])
    packed = g.op("Transpose", packed, perm=(0, 2, 1, 3)) if heads_first else packed
    q, k, v = g.op("Split", packed, axis=3, num_outputs=3, outputs=3)
    middle = [] if heads_first else [1]
    cos, sin = (g.input(name, ["t", *middle, entries]) for name in ("cos", "sin"))

    def embed(x):
        first, rest = g.op("Slice", x, [0], [width], [3]), g.op("Slice", x, [width], [SIZE], [3])
        if style == "halves":
            first = rotate(g, first, cos, sin, by_halves=False)
        else:
            first = rotate_neighbours(g, first, cos, sin, width, style == "stacked")
        return g.op("Concat", first, rest, axis=3) if width < SIZE else first

    operands = [x if heads_first else g.op("Transpose", x, perm=(0, 2, 1, 3)) for x in (embed(q), embed(k), v)]
    model = finish(g, attend(g, *operands))
    (spec,) = fused(model)
    assert [(h.layout, h.rotated, h.interleaved) for h in spec.operands[:2]] == [
        ("tokens", width, style != "halves")
    ] * 2
    tables = dict.fromkeys(("cos", "sin"), lambda _, t: normal(t, *middle, entries))
    assert_matches_onnxruntime(model, *tokens((1, 1), (3, 23), (1, 70), **tables))


def test_capped_scores():
    g = Graph()
    q, k, v = (g.input(name, [2, HEADS, length, SIZE]) for name, length in zip("qkv", ("t", "n", "n"), strict=True))
    mask = g.input("mask", ["t", "n"])
    model = g.model(
        attend(g, q, k, v, lambda s: g.op("Add", g.op("Mul", g.op("Tanh", g.op("Div", s, 2.0)), 4.0), mask))
    )
    assert [(spec.scale, spec.cap) for spec in fused(model)] == [(0.5, 4.0)]
    feeds = [
        {"q": 3 * normal(2, HEADS, t, SIZE), "k": normal(2, HEADS, n, SIZE), "v": normal(2, HEADS, n, SIZE)}
        | {"mask": np.where(np.tri(t, n, n - t, bool), normal(t, n), LOWEST)}
        for t, n in ((1, 37), (30, 45))
    ]
    assert_matches_onnxruntime(model, *feeds)


def test_keys_that_a_window_or_blocks_hide_are_never_read():
    g, length = Graph(), 300
    q, k, v = (g.input(name, [1, 2, "t", SIZE]) for name in "qkv")
    model = g.model(attend(g, q, k, v, lambda scores: g.op("Add", scores, g.input("mask", ["t", "t"]))))
    at, feed = np.arange(length), {name: normal(1, 2, length, SIZE) for name in "qkv"}
    behind = at[:, None] - at
    patterns = [(behind >= 0) & (behind < 20), (abs(behind) < 9) | (at < 2), at[:, None] // 50 == at // 50]
    feeds = [feed | {"mask": np.where(seen, 0, LOWEST).astype(np.float32)} for seen in patterns]
    scattered = feed | {"mask": np.where(RNG.random(length) < 0.15, normal(length, length), LOWEST)}
    module = assert_matches_onnxruntime(model, *feeds, scattered)
    for one in feeds:  # a value that was read would spread its NaN, even with no weight
        (result,) = module.run(None, one | {"v": np.where(at[:, None] == 140, np.nan, one["v"])})
        assert np.isnan(result[0, 0, 140]).all()
        assert not np.isnan(result[:, :, :64]).any()
        assert not np.isnan(result[:, :, 256:]).any()


def test_a_cache_is_read_in_place():
    g = Graph()
    q, *new = projected(g, (HEADS, 2, 2))
    k, v = (g.op("Concat", g.input(name, ["b", 2, "p", SIZE]), x, axis=2) for name, x in zip("kv", new, strict=True))
    model = finish(g, attend(g, q, repeat_heads(g, k, 2), repeat_heads(g, v, 2)), k, v)
    (spec,) = fused(model)
    assert [(heads.layout, heads.count) for heads in spec.operands] == [("tokens", 4), ("heads", 2), ("heads", 2)]
    feeds = [
        {"x": normal(b, t, FEATURES), "k": normal(b, 2, p, SIZE), "v": normal(b, 2, p, SIZE)}
        for b, t, p in [(1, 9, 0), (1, 1, 9), (2, 1, 70), (2, 3, 15), (1, 18, 5)]
    ]
    assert_matches_onnxruntime(model, *feeds)


@pytest.mark.parametrize("interleaved", [False, True])
def test_query_key_and_value_from_one_layer(interleaved):
    g = Graph()
    packed = g.linear(g.input("x", ["b", "t", FEATURES]), FEATURES, 3 * FEATURES)
    if interleaved:
        parts = g.op("Split", split_heads(g, packed, HEADS, 3 * SIZE), axis=3, num_outputs=3, outputs=3)
    else:
        stacked = g.op("Transpose", g.op("Reshape", packed, [0, 0, 3, HEADS, SIZE]), perm=(2, 0, 3, 1, 4))
        parts = [g.op("Gather", stacked, number) for number in range(3)]
    model, feeds = finish(g, attend(g, *parts)), tokens((2, 41))
    module = assert_matches_onnxruntime(model, *feeds, format="sell")
    assert kernels(module, feeds[0]) == ["to_panels", "sell_layer", "attention", "sell_layer", "from_panels"]


def test_batch_and_heads_in_one_axis():
    g = Graph()
    q, k, v = (g.op("Reshape", x, [2 * HEADS, 11, SIZE]) for x in projected(g))
    scores = g.op("Reshape", g.op("MatMul", q, g.op("Transpose", k, perm=(0, 2, 1))), [2, HEADS, 11, 11])
    scores = g.op("Reshape", g.op("Add", scores, g.input("mask", [2, 1, 11, 11])), [2 * HEADS, 11, 11])
    model = finish(g, g.op("Reshape", g.op("MatMul", g.op("Softmax", scores, axis=2), v), [2, HEADS, 11, SIZE]))
    feeds = tokens((2, 11), mask=lambda b, t: normal(b, 1, t, t))
    module = assert_matches_onnxruntime(model, *feeds, input_shapes={"x": (2, 11, FEATURES)}, format="sell")
    assert kernels(module, feeds[0]).count("from_panels") == kernels(module, feeds[0]).count("attention") == 1


@pytest.mark.parametrize("stride", [32, 5000])
def test_attention_over_the_pixels_of_a_dynamic_image(stride):
    g = Graph()
    pixels = g.op("Slice", g.input("x", ["b", 24, "h", "w"]), [0, 0], [2**62] * 2, [2, 3], [stride] * 2)
    q, k, v = g.op("Split", g.op("Reshape", pixels, [0, 2, 12, -1]), axis=2, num_outputs=3, outputs=3)
    weights = g.op("Softmax", g.op("MatMul", g.op("Transpose", q, perm=(0, 1, 3, 2)), k), axis=-1)
    model = g.model(g.op("MatMul", weights, g.op("Transpose", v, perm=(0, 1, 3, 2))))
    assert len(fused(model)) == (stride == 32)
    assert_matches_onnxruntime(model, {"x": normal(1, 24, 2, 2 * stride + 1)})


def test_the_sequence_axis_first():
    g = Graph()
    x = g.input("x", [9, 3, FEATURES])
    q, k, v = (g.op("Reshape", g.linear(x, FEATURES, FEATURES), [9, 3 * HEADS, SIZE]) for _ in range(3))
    scores = g.op("MatMul", g.op("Transpose", q, perm=(1, 0, 2)), g.op("Transpose", k, perm=(1, 2, 0)))
    context = g.op("MatMul", g.op("Softmax", scores, axis=-1), g.op("Transpose", v, perm=(1, 0, 2)))
    model = g.model(g.linear(g.op("Reshape", g.op("Transpose", context, perm=(1, 0, 2)), [27, FEATURES]), FEATURES, 8))
    assert len(fused(model)) == 1
    assert_matches_onnxruntime(model, {"x": normal(9, 3, FEATURES)})


@pytest.mark.parametrize(
    "obstacle", ["weights are an output", "softmax of another axis", "a mild filler", "a late cap"]
)
def test_what_is_not_attention_is_left_alone(obstacle):
    g = Graph()
    q, k, v = projected(g)
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=(0, 1, 3, 2)))
    if obstacle == "a mild filler":
        scores = g.op("Where", causal(1, 6), scores, -3.0)
    elif obstacle == "a late cap":
        scores = g.op("Tanh", g.op("Add", scores, g.random(6, 6)))
    weights = g.op("Softmax", scores, axis=2 if obstacle == "softmax of another axis" else 3)
    model = finish(g, g.op("MatMul", weights, v), *[weights] * (obstacle == "weights are an output"))
    assert not fused(model)
    assert_matches_onnxruntime(model, *tokens((2, 6)))


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.data())
def test_any_ranks_and_broadcasts(data):
    leading = data.draw(st.lists(st.integers(1, 3), max_size=3))
    queries, keys, depth, size = (data.draw(st.sampled_from([1, 5, 8, 17])) for _ in range(4))

    def narrowed(shape):
        return [data.draw(st.sampled_from([extent, 1])) for extent in shape][data.draw(st.integers(0, len(shape))) :]

    shapes = {
        "q": [*leading, queries, depth],
        "k": [*narrowed(leading), depth, keys],
        "v": [*narrowed(leading), keys, size],
        "mask": narrowed([*leading, queries, keys]),
    }
    g = Graph()
    q, k, v, mask = (g.input(name, shape) for name, shape in shapes.items())
    model = g.model(g.op("MatMul", g.op("Softmax", g.op("Add", g.op("MatMul", q, k), mask), axis=-1), v))
    assert len(fused(model)) == 1
    assert_matches_onnxruntime(model, {name: np.asarray(normal(*shape)) for name, shape in shapes.items()})


@pytest.mark.filterwarnings("error")
def test_a_result_that_is_reshaped_by_sizes_which_are_equal_only_when_running():
    """As in the general program of Whisper's decoder, where each input has a batch of its own."""
    g = Graph()
    context = attend(g, *projected(g))
    shape = g.op("Concat", g.op("Shape", g.input("other", ["c"])), [-1], g.op("Shape", context, start=2), axis=0)
    model = finish(g, g.op("Reshape", context, shape))
    assert_matches_onnxruntime(model, *tokens((2, 3), (3, 1), other=lambda b, _: normal(b)))
