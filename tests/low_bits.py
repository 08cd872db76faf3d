"""MatMulNBits layers with known levels."""

from dataclasses import dataclass

import numpy as np


@dataclass
class LowBits:
    stored: np.ndarray  # [outputs, groups, block]
    zeros: np.ndarray | None
    scales: np.ndarray
    inputs: int
    bits: int

    @staticmethod
    def random(rng, outputs, inputs, block=32, sparsity=0.0, bits=4, symmetric=True):
        shape = (outputs, -(-inputs // block))
        zeros = None if symmetric else rng.integers(0, 1 << bits, shape, np.uint8)
        middle = np.full(shape, 1 << bits - 1, np.uint8) if symmetric else zeros
        stored = rng.integers(0, 1 << bits, (*shape, block), np.uint8)
        stored = np.where(rng.random(stored.shape, np.float32) < sparsity, middle[..., None], stored)
        scales = rng.uniform(0.5, 1.5, shape) * rng.choice([-3, 3], shape) / (1 << bits) / inputs**0.5
        return LowBits(stored, zeros, scales.astype(np.float32), inputs, bits)

    def dense(self):
        middle = 1 << self.bits - 1 if self.zeros is None else self.zeros[..., None]
        weights = (self.stored.astype(np.float64) - middle) * self.scales[..., None]
        return weights.reshape(len(weights), -1)[:, : self.inputs]

    def multiply(self, g, x, level=0):
        zeros = [] if self.zeros is None else [self.packed(self.zeros)]
        sizes = {"N": len(self.stored), "K": self.inputs, "block_size": self.stored.shape[2], "bits": self.bits}
        arguments = x, self.packed(self.stored), self.scales, *zeros
        return g.op("MatMulNBits", *arguments, **sizes, accuracy_level=level, domain="com.microsoft")

    def gather(self, g, ids):
        table = self.packed(self.stored).reshape(len(self.stored), -1)
        sizes = {"block_size": self.stored.shape[2], "bits": self.bits}
        return g.op("GatherBlockQuantized", table, ids, self.scales, **sizes, domain="com.microsoft")

    def packed(self, values):
        if self.bits == 8:
            return values
        even = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)])
        return even[..., 0::2] | even[..., 1::2] << 4
