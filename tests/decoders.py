"""Small decoders with a key/value cache, written as their exporters write them, and generation through `run`."""

import copy
from functools import cache

import numpy as np
import onnx
import onnxruntime

import sparsec
from tests.graphs import Graph
from tests.low_bits import LowBits
from tests.networks import LOWEST, join_heads, split_heads

HEADS, SIZE, VOCABULARY, LIMIT = 2, 16, 300, 700
FEATURES = HEADS * SIZE
NAMES = ("past_key_values.0.{}", "present.0.{}")


def _named(g, name):
    g.nodes[-1].output[0] = name
    return name


@cache
def exported_decoder(names=NAMES, dtype="float32"):
    """As optimum's: the cache is concatenated, positions are an input, and the embeddings are tied."""
    g, to = Graph(), {"float32": 1, "float16": 10}[dtype]
    ids, positions = (g.input(name, ["batch", "sequence"], "int64") for name in ("input_ids", "position_ids"))
    mask, table = g.input("attention_mask", ["batch", "total"], "int64"), g.random(VOCABULARY, FEATURES, scale=0.3)
    x = g.op("Add", g.op("Gather", table, ids), g.op("Gather", g.random(LIMIT, FEATURES), positions))
    q, *new = (split_heads(g, g.linear(x, FEATURES, FEATURES, 0.7), HEADS, SIZE) for _ in range(3))
    present = []
    for part, own in zip(("key", "value"), new, strict=True):
        past = g.input(names[0].format(part), ["batch", HEADS, "past", SIZE], dtype)
        g.op("Concat", past, g.op("Cast", own, to=to), axis=2)
        present.append(_named(g, names[1].format(part)))
    keys, values = (g.op("Cast", cached, to=1) for cached in present)
    scores = g.op("MatMul", q, g.op("Transpose", keys, perm=(0, 1, 3, 2)))
    counts = g.op("Unsqueeze", g.op("Add", positions, 1), [1, 3]), g.op("Unsqueeze", g.op("CumSum", mask, 1), [1, 2])
    weights = g.op("Softmax", g.op("Where", g.op("Less", *counts), LOWEST, g.op("Mul", scores, 0.25)), axis=-1)
    x = g.layer_norm(g.op("Add", x, join_heads(g, g.op("MatMul", weights, values), FEATURES)), FEATURES)
    g.op("MatMul", x, table.T.copy())
    return g.model(_named(g, "logits"), *((name, dtype) for name in reversed(present)))


@cache
def merged_decoder():
    """As optimum's merged files: the whole model is in both branches of an If."""
    model = copy.deepcopy(exported_decoder())
    graph, outer = model.graph, [port.name for port in model.graph.output]
    branches = {}
    for side in ("then", "else"):
        own = onnx.compose.add_prefix_graph(graph, side, rename_inputs=False)
        branches[f"{side}_branch"] = onnx.helper.make_graph(own.node, side, [], own.output, own.initializer)
    del graph.node[:], graph.initializer[:]
    graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    graph.node.append(onnx.helper.make_node("If", ["use_cache_branch"], outer, **branches))
    return model


@cache
def built_decoder(level=0, window=-1):
    """As onnxruntime-genai's builder's: 4-bit tied weights, GroupQueryAttention, and a head size that is a name."""
    g, heads, features = Graph(), 3 * HEADS, 3 * FEATURES
    ids, mask = (
        g.input("input_ids", ["batch", "sequence"], "int64"),
        g.input("attention_mask", ["batch", "total"], "int64"),
    )
    pasts = [g.input(NAMES[0].format(part), ["batch", HEADS, "past", "kv_cache_dim"]) for part in ("key", "value")]
    lengths = g.op("Cast", g.op("Sub", g.op("ReduceSum", mask, [1], keepdims=0), [1]), to=6)
    total = g.op("Cast", g.op("Gather", g.op("Shape", mask), 1), to=6)
    angles = np.outer(np.arange(LIMIT), 100.0 ** -np.linspace(0, 1, SIZE // 2)).astype(np.float32)
    table = LowBits.random(g.rng, VOCABULARY, features)
    x = g.op("Mul", table.gather(g, ids), 25.0)
    packed = LowBits.random(g.rng, features + 2 * FEATURES, features).multiply(g, x, level)
    settings = {"num_heads": heads, "kv_num_heads": HEADS, "do_rotary": 1, "local_window_size": window}
    arguments = packed, "", "", *pasts, lengths, total, np.cos(angles), np.sin(angles)
    context = g.op("GroupQueryAttention", *arguments, **settings, outputs=3, domain="com.microsoft")[0]
    g.nodes[-1].output[1:] = present = [NAMES[1].format(part) for part in ("key", "value")]
    x = g.op("Add", g.op("Mul", x, 0.02), LowBits.random(g.rng, features, features).multiply(g, context, level))
    table.multiply(g, g.layer_norm(x, features), level)
    return g.model(_named(g, "logits"), *present)


@cache
def compiled(make, *arguments, **options):
    return sparsec.compile(make(*arguments), **{"verify": False, "threads": 2, **options})


@cache
def session(make, *arguments):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(make(*arguments).SerializeToString(), options)


def feed_of(engine, tokens, caches=None):
    """For the tokens that follow these keys and values."""
    ports = {port.name: port for port in engine.get_inputs()}
    pasts = [port for port in ports.values() if len(port.shape) == 4]
    caches = caches or [np.zeros((1, HEADS, 0, SIZE), "f2" if "16" in port.type else "f4") for port in pasts]
    seen = caches[0].shape[2]
    feed = {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, seen + len(tokens)), np.int64),
        "position_ids": np.arange(seen, seen + len(tokens))[None],
    }
    return {name: feed[name] for name in feed if name in ports} | {
        p.name: c for p, c in zip(pasts, caches, strict=True)
    }


def logits_of(engine, tokens):
    return engine.run(["logits"], feed_of(engine, list(tokens)))[0][0]


def greedy(engine, prompt, count):
    """With no cache at all, so that nothing is shared with what it checks."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_of(engine, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def text(length, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=length).tolist()
