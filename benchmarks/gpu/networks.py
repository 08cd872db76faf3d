"""The whole models of the GPU bundle, as ONNX."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from benchmarks.gpu.device import networks
from benchmarks.gpu.device.summary import BERT_BASE
from tests.cuda import models
from tests.graphs import Graph
from tests.networks import join_heads, padding_mask, split_heads


@dataclass(frozen=True)
class Whole:
    name: str
    model: onnx.ModelProto
    feed: dict[str, np.ndarray]
    options: dict[str, Any] = field(default_factory=dict)  # of `compile`
    network: tuple[Any, ...] = ()  # PyTorch's form and its arguments, if the model is to be timed

    @property
    def half(self) -> bool:
        return self.options.get("precision") == 16 or any(array.dtype == np.float16 for array in self.feed.values())


def small_models() -> Iterator[Whole]:
    for name, (model, inputs), sizes, options in (
        ("tiny BERT", models.bert(), (3, 45), {}),
        ("tiny BERT, few tokens", models.bert(), (1, 3), {}),
        ("tiny BERT in CSR", models.bert(), (3, 45), {"format": "csr"}),
        ("tiny BERT in bitmasks, precision 16", models.bert(), (3, 70), {"format": "bitmask", "precision": 16}),
        ("tiny CNN", models.cnn(), (3,), {}),
        ("tiny CNN in CSR", models.cnn(), (3,), {"format": "csr"}),
        ("4-bit weights", models.four_bit(), (1,), {}),
        ("other operators", models.other_operators(), (5,), {}),
    ):
        yield Whole(name, model, inputs(*sizes), options)


def timed_models() -> Iterator[Whole]:
    yield encoder(BERT_BASE, "2:4", 768, 12, (8, 128), precision=16)
    yield encoder("a layer of BERT-base, 90% zeros, fp32", "unstructured 0.9", 768, 1, (8, 128))
    yield stack("2:4 stack, fp16", "2:4", 1024, 2, 1024)


def encoder(name: str, pattern: str, width: int, layers: int, shape: tuple[int, int], **options: Any) -> Whole:
    g, heads = Graph(), (width // networks.HEAD_SIZE, networks.HEAD_SIZE)

    def normed(x: str, y: Any) -> str:
        return g.op("LayerNormalization", g.op("Add", x, y), np.ones(width, np.float32), np.zeros(width, np.float32))

    words, positions = networks.embeddings(width)
    x = normed(g.op("Gather", words, g.input("ids", shape, "int64")), positions[: shape[1]])
    mask = padding_mask(g, g.input("mask", shape, "int64"))
    for *projections, output, up, down in networks.encoder_layers(pattern, width, layers):
        q, k, v = (_linear(g, x, each) for each in projections)
        scores = g.op("MatMul", split_heads(g, q, *heads), split_heads(g, k, *heads, (0, 2, 3, 1)))
        weights = g.op("Softmax", g.op("Add", g.op("Div", scores, networks.HEAD_SIZE**0.5), mask))
        x = normed(_linear(g, join_heads(g, g.op("MatMul", weights, split_heads(g, v, *heads)), width), output), x)
        x = normed(_linear(g, g.op("Gelu", _linear(g, x, up)), down), x)
    lengths = np.linspace(shape[1], shape[1] // 2, shape[0])[:, None]
    feed = {
        "ids": g.rng.integers(networks.VOCABULARY, size=shape),
        "mask": (np.arange(shape[1]) < lengths).astype(np.int64),
    }
    return Whole(name, g.model(x), feed, options, ("encoder", pattern, width, layers))


def stack(name: str, pattern: str, width: int, layers: int, tokens: int) -> Whole:
    g = Graph()
    x = g.input("x", [tokens, width], "float16")
    for layer in networks.stack_layers(pattern, width, layers):
        x = g.op("Relu", _linear(g, x, layer, np.float16))
    feed = {"x": g.random(tokens, width).astype(np.float16)}
    return Whole(name, g.model((x, "float16")), feed, network=("stack", pattern, width, layers))


def _linear(g: Graph, x: str, layer: networks.Dense, dtype: type = np.float32) -> str:
    return g.op("Add", g.op("MatMul", x, layer.weight.T.astype(dtype)), layer.bias.astype(dtype))
