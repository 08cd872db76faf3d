"""A toy number type: the upper 16 bits of each fp32 weight and input, with fp32 sums."""

from dataclasses import dataclass, replace

import numpy as np
from tvm import tirx

from sparsec.formats.words import Word
from sparsec.methods.cpu.encoded import EncodedPanels
from sparsec.methods.cpu.panels import PanelProduct
from sparsec.schedules.cpu.encodings.encoding import Encoding, side_by_side
from sparsec.schedules.cpu.integer.dot import as_type, joined
from sparsec.schedules.tir import lanes_of, splat
from sparsec.sparsity.matrix import Matrix


@dataclass(frozen=True)
class Chopped(Encoding):
    bits = 16
    name = "chopped"
    word = Word(1, "int16")

    def encode(self, weight, tile):
        return Matrix((weight.dense().view(np.int32) >> 16).astype(np.float32)), np.zeros(0, np.int32)

    def decode(self, stored, table, tile):
        return (stored.astype(np.int32) << 16).view(np.float32)

    def packer(self, chunk):
        return lambda vectors: side_by_side([as_type(vector, "int32") >> like(vector, 16) for vector, _ in vectors])

    def multiply_add(self, sums, inputs, weights, cpu):
        return sums + widened(inputs) * widened(weights)


def widened(cells):
    """A 32-bit lane has two values."""
    return as_type(joined(cells << like(cells, 16), cells & like(cells, -1 << 16)), "float32")


def like(vector, number):
    return splat(tirx.const(number, "int32"), lanes_of(vector))


def with_chopped(target):
    """In every format of the target that can hold it."""
    hosts = [method for method in target.methods if isinstance(method, PanelProduct)]
    return replace(target, methods=(*target.methods, *(EncodedPanels(host.cpu, host, Chopped()) for host in hosts)))
