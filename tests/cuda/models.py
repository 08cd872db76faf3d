"""Whole models for the emulator and for the GPU bundle. Each gives an ONNX model and a function that makes inputs."""

import numpy as np

from benchmarks.gpu.device.cases import make_weight
from sparsec.epilogues import Bias, Norm
from tests.graphs import Graph
from tests.networks import padding_mask, self_attention


def normed(outputs):
    """An epilogue, and the same in numpy."""
    bias, gain, shift = np.random.default_rng(0).standard_normal((3, outputs), np.float32)

    def apply(y):
        centred = y + bias - (y + bias).mean(axis=1, keepdims=True)
        return centred / np.sqrt(centred.var(axis=1, keepdims=True) + 1e-5) * gain + shift

    return (Bias(bias), Norm(True, 1e-5, gain, shift)), apply


def bert(width=32, heads=2, layers=2, vocabulary=50):
    g = Graph()
    ids, mask = (g.input(name, ["batch", "sequence"], "int64") for name in ("ids", "mask"))
    positions = g.op("Slice", g.random(128, width), [0], g.op("Shape", ids, start=1), [0])
    x = g.layer_norm(g.op("Add", g.op("Gather", g.random(vocabulary, width), ids), positions), width)
    bias = padding_mask(g, mask)
    for _ in range(layers):
        x = g.layer_norm(g.op("Add", self_attention(g, x, heads, width // heads, bias, sparsity=0.9), x), width)
        inner = g.op("Gelu", g.linear(x, width, 4 * width))
        x = g.layer_norm(g.op("Add", g.linear(inner, 4 * width, width), x), width)

    def inputs(batch, sequence):
        lengths = np.linspace(sequence, 1, batch)[:, None]
        mask = (np.arange(sequence) < lengths).astype(np.int64)
        return {"ids": g.rng.integers(0, vocabulary, (batch, sequence)), "mask": mask}

    return g.model(x), inputs


def cnn(width=8, side=18):
    """A stem, a residual block, a depthwise layer and a classifier."""
    g = Graph()

    def convolution(x, inputs, outputs, size, stride=1, group=1, sparsity=0.9):
        weight = g.weight(inputs // group * size * size, outputs, sparsity).T.reshape(outputs, -1, size, size)
        y = g.op("Conv", x, weight, strides=[stride] * 2, pads=[size // 2] * 4, group=group)
        return g.op("BatchNormalization", y, *(np.abs(g.random(outputs)) + np.float32(0.5) for _ in range(4)))

    x = g.op("Relu", convolution(g.input("image", ["batch", 3, side, side]), 3, width, 5, 2, sparsity=0))
    x = g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = convolution(g.op("Relu", convolution(x, width, 2 * width, 1, sparsity=0.5)), 2 * width, width, 3)
    x = g.op("Relu", g.op("Add", y, x))
    x = g.op("Clip", convolution(x, width, width, 3, group=width, sparsity=0), 0.0, 6.0)
    logits = g.linear(g.op("Flatten", g.op("GlobalAveragePool", x)), width, 10, sparsity=0)
    return g.model(g.op("Softmax", logits)), lambda batch: {"image": g.random(batch, 3, side, side)}


def two_of_four_stack(width=64, layers=2):
    g = Graph()
    x = g.input("x", ["tokens", width], "float16")
    for _ in range(layers):
        weight = g.rng.permutation(make_weight("2:4", width, width, np.float16)).T.astype(np.float16)
        x = g.op("Relu", g.op("Add", g.op("MatMul", x, weight), g.random(width).astype(np.float16)))
    return g.model((x, "float16")), lambda tokens: {"x": g.random(tokens, width).astype(np.float16)}


def four_bit(width=64, block=32, bits=4):
    """A gated feed-forward block as onnxruntime's quantiser writes it, whose first two layers merge."""
    g = Graph()

    def product(x):
        codes = g.rng.integers(256, size=(width, width // block, block * bits // 8), dtype=np.uint8)
        zeros = g.rng.integers(256, size=(width, -(-width // block * bits // 8)), dtype=np.uint8)
        scales = g.random(width, width // block, scale=width**-0.5 / 2**bits)
        sizes = {"N": width, "K": width, "bits": bits, "block_size": block}
        return g.op("MatMulNBits", x, codes, scales, zeros, **sizes, domain="com.microsoft")

    x = g.input("x", ["tokens", width])
    y = product(g.op("Max", product(x), product(x)))
    return g.model(y), lambda tokens: {"x": g.random(tokens, width)}


def other_operators():
    """Something for each kernel that is not a layer's."""
    g = Graph()
    x, y, places = g.input("x", ["rows", 70]), g.input("y", [2, 70, 67]), g.input("places", ["rows", 3], "int64")
    long = g.op("Tile", x, [1, 30])
    values, order = g.op("TopK", g.op("Round", x), [4], outputs=2)
    three = g.op("GatherElements", x, places, axis=1)
    outputs = [
        g.op("MatMul", x, y),
        g.op("Transpose", y, perm=[0, 2, 1]),
        g.op("Concat", x, values, three, axis=1),
        g.op("Softmax", long),
        g.op("LogSoftmax", x),
        g.op("ReduceMax", long, [1]),
        g.op("ReduceMean", y, [1]),
        g.layer_norm(long, 2100),
        g.op("CumSum", x, 1, exclusive=1),
        g.op("ScatterElements", x, places, three, axis=1, reduction="add"),
        g.op("ScatterND", y, [[1, 5], [0, 69]], g.random(2, 67)),
        g.op("ScatterND", y, [[1, 5], [1, 5]], g.random(2, 67), reduction="mul"),
        g.op("Where", g.op("Less", x, 0.0), g.op("Erf", x), g.op("Sqrt", g.op("Abs", x))),
        (g.op("Cast", g.op("Round", x), to=10), "float16"),
        (order, "int64"),
        (g.op("ArgMax", x, axis=1), "int64"),
        (g.op("Div", order, g.op("Add", g.op("Abs", g.op("Gather", places, [0], axis=1)), 1)), "int64"),
    ]

    def inputs(rows):
        chosen = g.rng.integers(-70, 70, (rows, 3))
        chosen[:, 2] = chosen[:, 0]
        return {"x": g.random(rows, 70), "y": g.random(2, 70, 67), "places": chosen}

    return g.model(*outputs), inputs
