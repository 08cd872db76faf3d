"""Convolutions for the graphs of tests."""

import math
from dataclasses import replace

import numpy as np

from sparsec import hardware


def filters(g, outputs, inputs, *window, sparsity=0.9):
    scale = max(inputs * math.prod(window) * (1 - sparsity), 1) ** -0.5
    shape = (outputs, inputs, *window)
    return g.random(*shape, scale=scale) * (g.rng.random(shape) >= sparsity)


def conv(g, x, inputs, outputs, size=1, sparsity=0.9, **attributes):
    """Square, with a bias, and padded to keep the image's size."""
    weight = filters(g, outputs, inputs // attributes.get("group", 1), size, size, sparsity=sparsity)
    return g.op("Conv", x, weight, g.random(outputs, scale=0.3), **{"pads": [size // 2] * 4, **attributes})


def batch_norm(g, x, channels):
    gain, variance = 1 + g.random(channels, scale=0.2), 0.5 + np.abs(g.random(channels))
    return g.op("BatchNormalization", x, gain, g.random(channels), g.random(channels), variance)


def cpu_with(lanes):
    """This machine, running the tiles that NEON (4 lanes), AVX2 (8) or AVX-512 (16) would get."""
    return replace(hardware.host_cpu(), lanes=lanes, registers=16 if lanes == 8 else 32)
