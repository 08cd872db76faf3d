"""The three attention kernels on the emulator, against onnxruntime."""

import numpy as np
import pytest

from sparsec import compiler
from sparsec.ops.attention import Attention
from sparsec.options import Options
from tests.cuda.test_models import check
from tests.graphs import Graph
from tests.networks import kernels, specs, split_heads


def fused(model):
    (spec,) = specs(compiler.plan(model, Options(target="cuda")), Attention)
    return spec


@pytest.mark.parametrize(
    ("queries", "size", "value_size"), [(15, 6, 40), (65, 6, 40), (16, 20, 3), (17, 136, 8), (2, 256, 36), (2, 260, 8)]
)
def test_attention_with_grouped_heads_and_a_causal_mask(emulator, queries, size, value_size):
    """16 queries or more run on the tensor cores, and fewer have a block each, unless the head is too large."""
    g = Graph(opset=23)
    shapes = {"q": (2, 4, queries, size), "k": (2, 2, 67, size), "v": (2, 2, 67, value_size)}
    model = g.model(g.op("Attention", *(g.input(name, shape) for name, shape in shapes.items()), is_causal=1))
    feed = {name: g.random(*shape) for name, shape in shapes.items()}
    assert "attention" in kernels(check(model, feed), feed)


@pytest.mark.parametrize("queries", [3, 16])
def test_attention_past_a_whole_step_of_masked_keys(emulator, queries):
    g = Graph()
    q, k, v = g.input("q", [1, 2, queries, 8]), g.input("k", [1, 2, 8, 40]), g.input("v", [1, 2, 40, 8])
    scores = g.op("Add", g.op("MatMul", q, k), g.input("mask", [queries, 40]))
    mask = np.zeros((queries, 40), np.float32)
    mask[0, :35], mask[1] = -np.inf, np.finfo(np.float32).min
    feed = {"q": g.random(1, 2, queries, 8), "k": g.random(1, 2, 8, 40), "v": g.random(1, 2, 40, 8), "mask": mask}
    check(g.model(g.op("MatMul", g.op("Softmax", scores), v)), feed)


@pytest.mark.parametrize("tokens", [5, 33])
def test_attention_rotates_its_query_and_key(emulator, tokens):
    g = Graph()
    x, cos, sin = g.input("x", [2, tokens, 16]), g.input("cos", [tokens, 8]), g.input("sin", [tokens, 8])

    def rotated(heads):
        first, second = g.op("Split", heads, axis=-1, num_outputs=2, outputs=2)
        turned = g.op("Concat", g.op("Neg", second), first, axis=-1)
        return g.op("Add", g.op("Mul", heads, cos), g.op("Mul", turned, sin))

    q, k, v = (split_heads(g, g.linear(x, 16, 16, 0), 2, 8) for _ in range(3))
    scores = g.op("MatMul", rotated(q), g.op("Transpose", rotated(k), perm=(0, 1, 3, 2)))
    feed = {"x": g.random(2, tokens, 16), "cos": g.random(tokens, 8), "sin": g.random(tokens, 8)}
    module = check(g.model(g.op("MatMul", g.op("Softmax", scores), v)), feed)
    assert "concat" not in kernels(module, feed)


@pytest.mark.parametrize(("width", "interleaved"), [(4, 0), (6, 1)])
def test_partial_and_interleaved_rotation(emulator, width, interleaved):
    g = Graph(opset=23)
    x, tables = g.input("x", [1, "t", 32]), [g.input(name, [1, "t", width // 2]) for name in ("cos", "sin")]
    q, k, v = (split_heads(g, g.linear(x, 32, 32, 0), 2, 16) for _ in range(3))
    q, k = (
        g.op("RotaryEmbedding", each, *tables, interleaved=interleaved, rotary_embedding_dim=width) for each in (q, k)
    )
    model = g.model(g.op("Attention", q, k, v))
    assert (fused(model).key.rotated, fused(model).key.interleaved) == (width, bool(interleaved))
    sizes = {"x": 32, "cos": width // 2, "sin": width // 2}
    check(model, *({name: g.random(1, tokens, size) for name, size in sizes.items()} for tokens in (3, 18)))


@pytest.mark.parametrize("options", [{}, {"precision": 16, "tolerance": 4e-3}], ids=["fp32", "fp16"])
def test_capped_scores(emulator, options):
    g = Graph(opset=23)
    operands = (g.input(name, [1, 2, length, 16]) for name, length in zip("qkv", ("t", 140, 140), strict=True))
    model = g.model(g.op("Attention", *operands, softcap=1.5))
    assert fused(model).cap == 1.5
    keys = {"k": g.random(1, 2, 140, 16), "v": g.random(1, 2, 140, 16)}
    check(model, *({"q": g.random(1, 2, tokens, 16, scale=3)} | keys for tokens in (1, 17)), **options)


def test_a_query_with_no_key_in_sight_gives_zeros(emulator):
    g = Graph(opset=23)
    operands = (g.input(name, [1, 1, length, 8]) for name, length in zip("qkv", ("t", 5, 5), strict=True))
    model = g.model(g.op("Attention", *operands, g.input("mask", ["t", 5], "bool")))
    keys = {"k": g.random(1, 1, 5, 8), "v": g.random(1, 1, 5, 8)}
    check(model, *({"q": g.random(1, 1, t, 8), "mask": np.tri(t, 5, -1, bool)} | keys for t in (2, 16)))
