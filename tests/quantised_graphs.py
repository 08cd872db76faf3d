"""Small quantised models for tests, and the comparison with an onnxruntime whose sums do not saturate."""

import numpy as np

import sparsec
from sparsec.frontend.onnx.read import read_model
from sparsec.verify.reference import Reference
from tests.graphs import Graph

MICROSOFT = "com.microsoft"


def grid(scale, zero, dtype="uint8"):
    return np.array(scale, np.float32), np.array(zero, dtype)


class QuantisedGraph(Graph):
    def __init__(self, seed=0):
        super().__init__(seed, opset=21)

    def levels(self, *shape, sparsity=0.9, zero=0, dtype="int8", block=1):
        """Over the type's whole range. The zeros come in blocks along the second axis."""
        limits = np.iinfo(dtype)
        stored = self.rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        kept = self.rng.random((shape[0], -(-shape[1] // block), *shape[2:])) >= sparsity
        return np.where(kept.repeat(block, axis=1)[:, : shape[1]], stored, np.asarray(zero, dtype))

    def scales(self, count, inputs):
        """For results of about the input's size."""
        return (self.rng.uniform(0.5, 1.5, count) / (40 * inputs**0.5)).astype(np.float32)

    def rounded(self, x, scale, zero, dtype="uint8"):
        parameters = grid(scale, zero, dtype)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *parameters), *parameters)

    def qdq_linear(self, x, inputs, outputs, name=None, **pattern):
        stored = self.levels(outputs, inputs, **pattern).T
        zero = np.full(outputs, pattern.get("zero", 0), stored.dtype)
        return self.op("MatMul", x, self.op("DequantizeLinear", stored, self.scales(outputs, inputs), zero), name=name)

    def dynamic_linear(self, x, inputs, outputs, name=None, **pattern):
        """As onnxruntime's quantiser writes it. x may be the three outputs of a DynamicQuantizeLinear."""
        levels, scale, zero = x if isinstance(x, list) else self.op("DynamicQuantizeLinear", x, outputs=3)
        stored = self.levels(outputs, inputs, **pattern).T
        weight_zero = np.full(outputs, pattern.get("zero", 0), stored.dtype)
        sums = self.op("Cast", self.op("MatMulInteger", levels, stored, zero, weight_zero, name=name), to=1)
        product = self.op("Mul", sums, self.op("Mul", scale, self.scales(outputs, inputs)))
        return self.op("Add", product, self.random(outputs, scale=0.3))

    def qdq_convolution(self, x, channels, outputs, window, pattern=None, **attributes):
        shape = (outputs, channels // attributes.get("group", 1), *window)
        stored, scales = self.levels(*shape, **(pattern or {})), self.scales(outputs, np.prod(shape[1:]))
        zero = np.full(outputs, (pattern or {}).get("zero", 0), stored.dtype)
        weight = self.op("DequantizeLinear", stored, scales, zero, axis=0)
        return self.op("Conv", x, weight, self.random(outputs, scale=0.3), **attributes)


def assert_matches(model, *feeds, step=0.0, tolerance=2e-5, **options):
    """Return the module. A value on the edge of two levels may fall either way, so one in 100 may be a `step` out."""
    assert feeds
    module, reference = sparsec.compile(model, **{"verify": False, **options}), Reference(read_model(model))
    for inputs in feeds:
        for got, right in zip(module.run(None, inputs), reference.run(inputs).values(), strict=True):
            assert (got.shape, got.dtype) == (right.shape, right.dtype)
            error = np.abs(got.astype(float) - right)
            rounding = tolerance * np.abs(right).max(initial=0) if right.dtype.kind == "f" else 0
            assert error.max(initial=0) <= step + rounding
            assert np.count_nonzero(error > rounding) <= max(error.size // 100, 1)
    return module
