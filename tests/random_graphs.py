"""Seeded random models: layers of every pattern, in every spelling, with what may be fused into them or not.

`python -m tests.random_graphs FIRST LAST` checks a range of seeds against onnxruntime.
"""

import sys
import traceback
import warnings

import numpy as np

from sparsec.errors import SparsecWarning
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.methods import FAMILIES

FORMATS = ["auto", *sorted(FAMILIES)]
WIDTHS = (1, 3, 8, 16, 31, 33, 64, 65, 147, 260)
TOKENS = (1, 2, 7, 17, 49, 64, 65, 130)


class RandomModel:
    def __init__(self, seed):
        self.g = g = Graph(seed)
        self.dynamic = self.pick([False, True])
        self.leading = [self.pick([1, 2]), self.pick(TOKENS)][self.pick([0, 1]) :]
        self.features = self.pick(WIDTHS)
        declared = ["batch", "tokens"][-len(self.leading) :] if self.dynamic else self.leading
        self.values = [(g.input("x", [*declared, self.features]), self.features)]
        for _ in range(self.pick([1, 2, 3])):
            self.values.append(self.layer(*self.pick([self.values[-1]] * 2 + self.values)))
            for _ in range(self.pick([0, 1, 2, 3, 4])):
                step = self.pick([self.per_feature, self.activation, self.activation, self.merge, self.norm, self.move])
                self.values.append(step(*self.values[-1]))
        names = [name for name, _ in self.values[1:]]
        self.model = g.model(*dict.fromkeys([names[-1], self.pick([names[-1], self.pick(names)])]))

    def feeds(self):
        shapes = [self.leading] + [[*self.leading[:-1], self.pick(TOKENS)] for _ in range(2 * self.dynamic)]
        return [{"x": self.g.random(*shape, self.features)} for shape in shapes]

    def pick(self, options):
        return options[self.g.rng.integers(len(options))]

    def weight(self, inputs, outputs):
        g = self.g
        weight = g.weight(
            inputs,
            outputs,
            self.pick([0, 0.5, 0.9, 0.97]),
            self.pick([(1, 1), (1, 1), (4, 1), (1, 4), (4, 4), (16, 1)]),
        )
        pattern = self.pick(["as it is", "as it is", "2:4", "empty rows", "empty columns", "a full row", "zeros"])
        if pattern == "2:4":
            weight *= (np.arange(inputs)[:, None] + g.rng.integers(4, size=outputs)) % 4 < 2
        elif pattern == "empty rows":
            weight[:, g.rng.random(outputs) < 0.5] = 0
        elif pattern == "empty columns":
            weight[g.rng.random(inputs) < 0.5] = 0
        elif pattern == "a full row":
            weight[:, g.rng.integers(outputs)] = g.random(inputs, scale=inputs**-0.5)
        return weight * (pattern != "zeros" or self.pick([False, True]))

    def layer(self, x, inputs):
        g, outputs = self.g, self.pick([inputs, self.pick(WIDTHS)])
        weight, spelling = self.weight(inputs, outputs), self.pick(["plain", "plain", "gemm", "left", "masked"])
        if spelling == "gemm" and len(self.leading) == 1:
            return g.op("Gemm", x, weight.T, g.random(outputs), transB=1, alpha=0.5, beta=2.0), outputs
        if spelling == "left":
            return self.swapped(g.op("MatMul", weight.T, self.swapped(x))), outputs
        if spelling == "masked":
            weight = g.op("Transpose", g.op("Mul", np.float32(weight.T != 0), np.where(weight == 0, 1, weight).T))
        y = g.op("MatMul", x, weight)
        return self.pick([y, g.op("Add", g.random(outputs), y)]), outputs

    def swapped(self, x):
        return self.g.op("Transpose", x, perm=[1, 0] if len(self.leading) == 1 else [0, 2, 1])

    def per_feature(self, x, width):
        g, kind = self.g, self.pick(["Add", "Sub", "Mul", "Div"])
        factors = g.random(self.pick([width, 1]))
        if kind == "Div":
            return g.op(kind, x, np.abs(factors) + 0.5), width
        return g.op(kind, *self.pick([(x, factors), (factors, x)])), width

    def activation(self, x, width):
        g, kind = (
            self.g,
            self.pick(["Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSwish", "Gelu", "Clip", "silu", "erf"]),
        )
        if kind == "silu":
            return g.op("Mul", x, g.op("Sigmoid", x)), width
        if kind == "erf":
            return g.op("Mul", g.op("Mul", x, g.op("Add", g.op("Erf", g.op("Div", x, 2**0.5)), 1.0)), 0.5), width
        attributes = {"approximate": self.pick(["none", "tanh"])} if kind == "Gelu" else {}
        return g.op(kind, x, *([-0.5, 1.0] if kind == "Clip" else []), **attributes), width

    def merge(self, x, width):
        other = self.pick([name for name, size in self.values if size == width])
        return self.g.op(self.pick(["Add", "Add", "Mul", "Sub"]), *self.pick([(x, other), (other, x)])), width

    def norm(self, x, width):
        """A large epsilon keeps a row of nearly equal values from magnifying rounding errors."""
        g, kind = self.g, self.pick(["layer", "spelled out", "rms", "batch"])
        scale, shift = g.random(2, width)
        if kind == "layer":
            return g.op("LayerNormalization", x, scale, shift, epsilon=0.1), width
        if kind == "batch":
            moved = self.swapped if len(self.leading) == 2 else lambda value: value
            return moved(g.op("BatchNormalization", moved(x), scale, shift, g.random(width), 0.5 + scale**2)), width
        x = x if kind == "rms" else g.op("Sub", x, g.op("ReduceMean", x, [-1]))
        spread = g.op("Sqrt", g.op("Add", g.op("ReduceMean", g.op("Pow", x, 2.0), [-1]), 0.1))
        y = g.op("Mul", g.op("Div", x, spread), scale)
        return y if kind == "rms" else g.op("Add", y, shift), width

    def move(self, x, width):
        g, kind = self.g, self.pick(["slice", "concat", "softmax", "flat"])
        if kind == "slice":
            return g.op("Slice", x, [width // 2], [width], [-1]), width - width // 2
        if kind == "concat":
            other, size = self.pick(self.values)
            return g.op("Concat", x, other, axis=-1), width + size
        if kind == "softmax":
            return g.op("Softmax", x, axis=self.pick([-1, -2])), width
        return g.op("Reshape", g.op("Relu", g.op("Reshape", x, [-1, width])), g.op("Shape", x)), width


def check(seed):
    """Consecutive seeds go through all the formats, and each round changes whether they are fused."""
    made = RandomModel(seed)
    rounds, place = divmod(seed, len(FORMATS))
    options = {"format": FORMATS[place], "fuse": (rounds + place) % 2 == 0, "threads": made.pick([1, 2])}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SparsecWarning)  # of a format that cannot hold a layer
        assert_matches_onnxruntime(made.model, *made.feeds(), tolerance=1e-4, **options)


def main(first, last):
    failed = []
    for seed in range(first, last + 1):
        try:
            check(seed)
        except Exception:
            failed.append(seed)
            print(f"seed {seed}: {traceback.format_exc(limit=-1)}", flush=True)
    print(f"{last + 1 - first - len(failed)} seeds passed, and these failed: {failed}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
