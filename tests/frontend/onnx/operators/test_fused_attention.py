import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import sparsec
from tests.graphs import Graph, assert_matches_onnxruntime

MS = {"domain": "com.microsoft"}
PADDED = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])


@pytest.mark.parametrize("mask", [PADDED, np.int32([5, 3]), np.int32([5, 4, 0, 2])], ids=["flags", "ends", "spans"])
def test_attention_with_each_kind_of_mask(mask):
    g = Graph()
    x = g.input("x", [2, "tokens", 16])
    lengths = g.input("mask", [2, "tokens"] if mask.ndim == 2 else mask.shape, "int32")
    y = g.op(
        "Attention",
        x,
        g.weight(16, 40, 0.75),
        g.random(40),
        lengths,
        num_heads=2,
        qkv_hidden_sizes=[16, 16, 8],
        name="layer",
        **MS,
    )
    module = assert_matches_onnxruntime(g.model(y), {"x": g.random(2, 5, 16), "mask": mask})
    assert [(layer.name, layer.sparsity > 0.6) for layer in module.layers] == [("layer", True)]


def test_a_mask_of_lengths_whose_kind_only_running_tells():
    g = Graph()
    x, mask = g.input("x", ["batch", 5, 8]), g.input("mask", ["entries"], "int32")
    y = g.op("Attention", x, g.random(8, 24), g.random(24), mask, num_heads=2, **MS)
    masks = [3, 5], [4, 5, 1, 2], [3, 4, 0, 5, 10, 0, 5, 10]
    module = assert_matches_onnxruntime(g.model(y), *({"x": g.random(2, 5, 8), "mask": np.int32(m)} for m in masks))
    with pytest.raises(sparsec.InputError, match="a mask of"):
        module.run(None, {"x": g.random(2, 5, 8), "mask": np.int32([1, 2, 3])})


@pytest.mark.parametrize("cached", [0, 3])
def test_unidirectional_attention_with_other_numbers_of_keys(cached):
    g = Graph()
    operands = [g.input(name, [2, tokens, 8]) for name, tokens in zip("qkv", ("queries", "keys", "keys"), strict=True)]
    pasts = [g.random(2, 1, cached, 8) for _ in range(2 if cached else 0)]
    y = g.op("MultiHeadAttention", *operands, "", "", "", *pasts, num_heads=1, unidirectional=1, outputs=3, **MS)
    sizes = (3, 6), (1, 5), (5, 2), (3, 3)
    feeds = [{"q": g.random(2, n, 8), "k": g.random(2, keys, 8), "v": g.random(2, keys, 8)} for n, keys in sizes]
    assert_matches_onnxruntime(g.model(y[0]), *feeds)


def test_causal_attention_with_a_past():
    g = Graph()
    x, past = g.input("x", [2, "tokens", 16]), g.input("past", [2, 2, 2, "before", 8])
    mask = g.input("mask", [2, "total"], "int32")
    weight = g.weight(16, 48, 0.5)
    results = g.op("Attention", x, weight, g.random(48), mask, past, num_heads=2, unidirectional=1, outputs=2, **MS)
    feeds = [{"x": g.random(2, n, 16), "past": g.random(2, 2, 2, 5 - n, 8), "mask": PADDED} for n in (1, 3, 5)]
    assert_matches_onnxruntime(g.model(*results), *feeds)


def test_multi_head_attention_on_itself_and_across():
    g = Graph()
    shapes = {"q": (2, 2, 16), "k": (2, 2, 16), "v": (2, 2, 16), "pk": (2, 2, 3, 8), "pv": (2, 2, 3, 8)}
    q, k, v, pk, pv = (g.input(name, shape) for name, shape in shapes.items())
    bias = g.random(1, 2, 2, 5)
    cached = g.op("MultiHeadAttention", q, k, v, g.random(48), PADDED, bias, pk, pv, num_heads=2, outputs=3, **MS)
    causal = g.op("MultiHeadAttention", q, k, v, num_heads=4, unidirectional=1, scale=0.3, **MS)
    across = g.op("MultiHeadAttention", q, pk, pv, num_heads=2, **MS)
    assert_matches_onnxruntime(g.model(*cached, causal, across), {n: g.random(*s) for n, s in shapes.items()})


@pytest.mark.parametrize(
    "attributes",
    [
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 2, "softcap": 3.0, "smooth_softmax": 1},
    ],
    ids=["usual", "everything"],
)
def test_group_query_attention_from_prompt_to_token(attributes):
    g = Graph()
    packed = g.input("packed", ["batch", "tokens", 8 * 16])
    pasts = [g.input(name, ["batch", 2, "room", 16]) for name in ("keys", "values")]
    lengths = g.input("last", ["batch"], "int32"), g.input("total", [], "int32")
    inputs = packed, "", "", *pasts, *lengths, *g.random(2, 12, 8)
    results = g.op("GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=3, **attributes, **MS)

    def feeds(tokens, room, totals):
        batch = len(totals)
        caches = {name: g.random(batch, 2, room, 16) for name in pasts}
        given = {"last": np.int32(totals) - 1, "total": np.array(max(totals), np.int32)}
        return {"packed": g.random(batch, tokens, 128), **caches, **given}

    runs = feeds(4, 0, [4, 4]), feeds(1, 4, [5, 3]), feeds(3, 4, [7]), feeds(1, 9, [5])
    assert_matches_onnxruntime(g.model(*results), *runs)


@pytest.mark.parametrize("positions", [False, True], ids=["window", "position_ids"])
def test_group_query_attention_on_a_shared_cache_and_on_padded_prompts(positions):
    g = Graph()
    query = g.input("q", ["batch", "tokens", 32])
    fresh = [g.input(name, ["batch", "fresh", 16]) for name in "kv"]
    pasts = [g.input(name, ["batch", 1, "room", 16]) for name in ("keys", "values")]
    inputs = [query, *fresh, *pasts, g.input("last", ["batch"], "int32"), g.input("total", [], "int32")]
    inputs += [*g.random(2, 20, 8), *([g.input("positions", ["batch", "tokens"], "int64")] if positions else [])]
    attributes = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "local_window_size": -1 if positions else 2}
    results = g.op("GroupQueryAttention", *inputs, outputs=3, **attributes, **MS)

    def feeds(tokens, new, room, totals):
        batch = len(totals)
        given = {
            "q": g.random(batch, tokens, 32),
            "last": np.int32(totals) - 1,
            "total": np.array(max(totals), "int32"),
        }
        given |= {name: g.random(batch, new, 16) for name in fresh}
        given |= {name: g.random(batch, 1, room, 16) for name in pasts}
        return given | ({"positions": g.rng.integers(0, 12, (batch, tokens))} if positions else {})

    own = feeds(4, 4, 0, [4, 2]), feeds(4, 4, 8, [4, 1]), feeds(1, 1, 4, [5, 3]), feeds(3, 3, 4, [7])
    shared = feeds(1, 0, 4, [4, 3]), feeds(4, 0, 4, [4, 4]), feeds(2, 0, 6, [5])
    assert_matches_onnxruntime(g.model(*results), *own, *shared)


def test_rotary_embedding_with_one_position_or_all():
    g = Graph()
    x, split = g.input("x", [2, 3, 32]), g.input("split", [2, 2, 3, 16])
    outputs = [
        g.op("RotaryEmbedding", x, np.array([4]), *g.random(2, 9, 8), **MS),
        g.op(
            "RotaryEmbedding",
            x,
            np.array([[0, 1, 2], [8, 3, 3]]),
            *g.random(2, 9, 4),
            interleaved=1,
            num_heads=2,
            rotary_embedding_dim=8,
            **MS,
        ),
        g.op("RotaryEmbedding", split, np.array([[0, 1, 2], [5, 6, 7]]), *g.random(2, 9, 8), **MS),
        g.op("RotaryEmbedding", x, np.array([5]), *g.random(2, 9, 8), num_heads=2, rotary_embedding_dim=6, **MS),
    ]
    assert_matches_onnxruntime(g.model(*outputs), {"x": g.random(2, 3, 32), "split": g.random(2, 2, 3, 16)})


def test_onnx_attention_with_dynamic_sizes_and_a_cache():
    g = Graph(opset=23)
    q, k, v = (g.input(name, ["batch", heads, "tokens", 8]) for name, heads in (("q", 4), ("k", 2), ("v", 2)))
    pasts = [g.input(name, ["batch", 2, "before", 8]) for name in ("pk", "pv")]
    mask = g.input("mask", ["batch", 1, "tokens", "total"], "bool")
    results = g.op("Attention", q, k, v, mask, *pasts, outputs=3)
    feeds = {"q": g.random(2, 4, 3, 8), "k": g.random(2, 2, 3, 8), "v": g.random(2, 2, 3, 8)}
    feeds |= {"pk": g.random(2, 2, 2, 8), "pv": g.random(2, 2, 2, 8), "mask": PADDED[:, None, None].repeat(3, 2) > 0}
    assert_matches_onnxruntime(g.model(*results), feeds)


@pytest.mark.parametrize("width", ["covered", 1, 3])
def test_onnx_attention_hides_the_keys_that_its_mask_does_not_reach(width):
    g = Graph(opset=24)
    q, k, v = g.input("q", [1, 2, 2, 8]), g.input("k", [1, 2, "keys", 8]), g.input("v", [1, 2, "keys", 8])
    model = g.model(g.op("Attention", q, k, v, g.input("mask", [2, width])))
    module = sparsec.compile(model, verify=False)
    for covered in (1, 3, 5) if width == "covered" else (width,):
        feeds = {"q": g.random(1, 2, 2, 8), "k": g.random(1, 2, 5, 8), "v": g.random(1, 2, 5, 8)}
        feeds["mask"] = g.random(2, covered)
        np.testing.assert_allclose(module.run(None, feeds)[0], ReferenceEvaluator(model).run(None, feeds)[0], atol=1e-5)


def test_a_shared_cache_buffer_is_refused_by_name():
    g = Graph()
    y = g.op("Attention", g.input("x", [1, 2, 8]), g.random(8, 24), num_heads=2, past_present_share_buffer=1, **MS)
    with pytest.raises(sparsec.SparsecError, match=r"Attention0.*past_present_share_buffer"):
        sparsec.compile(g.model(y))
